//! Servers as hosted services set them up: with few permissions, and with idle timeouts.

use serde_json::json;

use crate::api::offering;
use crate::faults::{busy, ends_well, short_leased};
use crate::harness::{BROKER, CALLS, Site, calls, names};
use crate::intake::{Requester, with_id};
use crate::servers::{Server, repository, until};

/// The words of the manual's command that starts with `start`, for this site's namespace.
fn as_in_the_manual(site: &Site, start: &str) -> Vec<String> {
    let manual = std::fs::read_to_string(repository().join("docs/deploying.md")).unwrap().replace("\\\n", "");
    let line = manual.lines().find(|line| line.starts_with(start)).unwrap();
    shlex::split(
        &line
            .replace("default}", &format!("{}}}", site.namespace))
            .replace(r"fanfold\.default", &format!(r"fanfold\.{}", site.namespace)),
    )
    .unwrap()
}

fn with_least_acl(site: &mut Site, more: &[&str]) {
    let words = as_in_the_manual(site, "redis-cli ACL SETUSER");
    site.redis::<()>(&Vec::from_iter(words[1..].iter().map(String::as_str).chain(more.iter().copied())));
    let url = site.redis.as_ref().unwrap().url().replace("://", "://fanfold:PASSWORD@");
    site.env.push(("FANFOLD_REDIS_URL", url));
}

#[test]
fn the_least_acl_is_enough_and_no_script_needs_info() {
    let mut site = short_leased(Site::fleet());
    with_least_acl(&mut site, &[]);
    site.redis::<()>(&["CONFIG", "SET", "maxmemory", "1gb"]);
    let mut monitor = std::net::TcpStream::connect(("127.0.0.1", site.redis.as_ref().unwrap().port)).unwrap();
    std::io::Write::write_all(&mut monitor, b"MONITOR\r\n").unwrap();
    let run = busy(&mut site);
    site.orchestrator();
    site.orchestrators.remove(0);
    ends_well(&site, run, 0);
    let echo = "steps: {a: {cache: true, http: {service: witness, query: {id: '{{ input.line }}'}}}}";
    site.batch(echo, &names(1500), "--id first").expect(0, &[]);
    assert_eq!(site.batch(echo, &names(1500), "--reuse first").column(0), names(1500));
    for command in ["doctor", "runs", "limit 5", "limit --reset", "show first", "resume first", "delete first"] {
        site.cli(command).expect(0, &[]);
    }
    assert_eq!(site.redis::<redis::Value>(&["ACL", "LOG"]), redis::Value::Array(Vec::new()));
    site.redis = None;
    let seen = std::io::read_to_string(monitor).unwrap().to_lowercase();
    assert!(seen.contains(r#"lua] "hset""#) && !seen.contains(r#"lua] "info""#));
}

#[test]
fn a_missing_redis_permission_is_named_at_the_start() {
    for (removed, named) in [("-xtrim", "XTRIM"), ("resetchannels", "PUBLISH")] {
        let mut site = Site::fleet();
        with_least_acl(&mut site, &[removed]);
        site.cli("orchestrator").expect(2, &[named]);
        site.cli("worker").expect(2, &[named]);
        assert!(site.cli("doctor").expect(2, &[]).out.contains(named));
    }
}

#[test]
fn the_least_rabbitmq_permissions_are_enough_and_a_missing_one_is_named() {
    let mut site = offering(Site::fleet());
    let user = site.namespace.clone();
    site.env.push(("FANFOLD_AMQP_URL", BROKER.url().replace("://", &format!("://{user}:secret@"))));
    let words = as_in_the_manual(&site, "rabbitmqctl set_permissions");
    let [configure, write, read] =
        [3, 4, 5].map(|at| words[at].replace("articles", &user).replace("enriched", "results"));
    BROKER.control(&["add_user", &user, "secret"]);
    BROKER.control(&["set_permissions", &user, &configure, "^$", r"^fanfold\."]);
    let orchestrator = site.spawn("orchestrator");
    site.orchestrators.push(orchestrator);
    site.worker("");
    let run = site.begin(CALLS, "--id r", calls(3, 0));
    site.wait_for_status("r", "amq.default");
    let findings = site.cli("doctor").expect(1, &[]).out;
    assert!(findings.contains("amq.default") && findings.contains("nobody takes its requests"), "{findings}");
    BROKER.control(&["set_permissions", &user, &configure, &write, &read]);
    assert_eq!(run.finish().value(0), json!(names(3)));
    let requester = Requester::of(&site);
    requester.send("", with_id("m"), calls(2, 0));
    assert_eq!(requester.replies(&format!("{user}.results"), 1)["m"]["result"], json!(names(2)));
    site.cli("doctor").expect(0, &[]);
}

#[test]
fn a_connection_that_was_closed_as_idle_fails_no_request() {
    let mut site = Site::on(Server::redis(&["--timeout", "1"]), &BROKER);
    site.write("calls.yaml", CALLS);
    site.settings.1 = "[workflows.calls]\nfile = 'calls.yaml'".into();
    site.staff();
    let session = || site.redis::<String>(&["GET", &site.key("leader")]);
    let before = session();
    for _ in 0..3 {
        let request = json!({"workflow": "calls", "input": calls(1, 0)}).to_string();
        assert_eq!(site.orchestrators[0].request("POST /v1/runs?wait=60s", &request).unwrap().0, 200);
        // Those of the leader's loop are never idle: its writes, its reads and its inbox.
        let others = || site.redis::<String>(&["CLIENT", "LIST", "TYPE", "normal"]).lines().count() - 1;
        until("the idle connections are closed", || (others() <= 3).then_some(()));
    }
    assert_eq!(session(), before);
}
