//! TLS, passwords, secrets, and data that must stay data.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{CALLS, SECRET, Site, calls, names};
use crate::in_both_modes;
use crate::servers::{Server, free_port};
use crate::witness::{Reply, Witness};

fn holds(path: &Path, needle: &str) -> bool {
    match path.read_dir() {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), needle)),
        Err(_) => std::fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(needle)),
    }
}

/// In any output, log or stored run.
pub fn has_leaked(site: &Site) -> bool {
    let stored = site.redis.as_ref().map(|_| site.redis::<Vec<String>>(&["CONFIG", "GET", "dir"]).remove(1));
    holds(site.folder.path(), "5z1q") || stored.is_some_and(|folder| holds(Path::new(&folder), "5z1q"))
}

in_both_modes! {
    fn a_secret_reaches_its_service_and_nothing_else(site) {
        site.settings.1 = "headers = { X-Key = { env = 'TEST_SECRET' } }\nquery = { key = { env = 'TEST_SECRET' } }".into();
        site.witness.answer(|call| Reply::json(json!({"echo": call.header("x-key")})).status(call.id().parse().unwrap()));
        let workflow = "steps: {a: {http: {service: witness, query: {id: '{{ input }}', key: forged}, headers: {x-key: forged}}}}";
        assert_eq!(site.run(workflow, "", json!(200)).value(0), json!({"a": {"echo": "[secret]"}}));
        site.run(workflow, "", json!(400)).expect(1, &["[secret]"]);
        assert!(site.witness.calls().iter().all(|call| call.header("x-key") == SECRET && call.query["key"] == SECRET));
        let environment = site.eval("steps: {a: {exec: {command: [env]}}}").to_string();
        assert!(!environment.contains("TEST_SECRET") && !environment.contains("FANFOLD_REDIS_URL"));
        assert!(!has_leaked(site));
    }
}

#[test]
fn data_cannot_leave_its_place_in_a_url_a_header_or_a_command() {
    let (mut site, elsewhere) = (Site::local(), Witness::start());
    let text = "a b; $(echo no) ../x?y=1&z#%2e";
    let workflow = "steps: {url: {http: {service: witness, path: '/users/{{ input }}', query: {id: '{{ input }}'}}}, command: {exec: {command: [printf, '%s', '{{ input }}']}}}";
    assert_eq!(site.run(workflow, "", json!(text)).value(0), json!({"url": text, "command": text}));
    assert_eq!(site.witness.calls()[0].path, "/users/a%20b%3B%20%24%28echo%20no%29%20..%2Fx%3Fy%3D1%26z%23%252e");
    site.run(workflow, "", json!("..")).expect(1, &["url: invalid_action"]);
    site.run("steps: {a: {http: {service: witness, headers: {x: '{{ input }}'}}}}", "", json!("a\r\nb: c"))
        .expect(1, &["line break"]);
    assert_eq!(site.witness.count(), 1);

    let other_origin = elsewhere.url.clone();
    site.witness.answer(move |call| match call.path.as_str() {
        "/away" => call.echo().status(302).header("location", &other_origin),
        "/near" => call.echo().status(302).header("location", "/?id=followed"),
        _ => call.echo(),
    });
    assert_eq!(site.eval("steps: {a: {http: {service: witness, path: near}}}"), json!({"a": "followed"}));
    site.run("steps: {a: {http: {service: witness, path: away}}}", "", Value::Null).expect(1, &["not followed"]);
    assert_eq!(elsewhere.count(), 0);
}

#[test]
fn both_servers_work_over_tls_with_a_private_authority_and_passwords() {
    let mut site = Site::local();
    let openssl = |line: &str| {
        assert!(
            Command::new("openssl").args(line.split(' ')).current_dir(&site.folder).output().unwrap().status.success()
        )
    };
    let new_key = "req -x509 -newkey rsa:2048 -nodes -days 2";
    openssl(&format!("{new_key} -subj /CN=authority -keyout ca.key -out ca.pem"));
    openssl(&format!(
        "{new_key} -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    ));
    let [ca, cert, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| site.path(name).display().to_string());
    let (redis_port, amqp_port) = (free_port().to_string(), free_port());
    let tls = ["--tls-port", &redis_port, "--tls-cert-file", &cert, "--tls-key-file", &key, "--tls-auth-clients", "no"];
    site.redis = Some(Server::redis(&[&tls[..], &["--requirepass", "p/ss"]].concat()));
    let _broker = Server::rabbitmq(&format!(
        "listeners.ssl.default = 127.0.0.1:{amqp_port}\nssl_options.cacertfile = {ca}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}\n\
         ssl_options.verify = verify_none\ndefault_user = fleet\ndefault_pass = p/ss\n"
    ));
    crate::servers::until("the broker takes TLS", || std::net::TcpStream::connect(("127.0.0.1", amqp_port)).ok());
    let urls = [
        ("FANFOLD_REDIS_URL", format!("rediss://:p%2Fss@localhost:{redis_port}")),
        ("FANFOLD_AMQP_URL", format!("amqps://fleet:p%2Fss@localhost:{amqp_port}")),
    ];
    site.env.extend(urls.clone());
    site.cli("worker").expect(2, &["certificate"]);
    site.env.push(("FANFOLD_TLS_CA_FILE", ca));
    for (name, url) in urls {
        let outcome = site.with_env(name, url.replace("p%2Fss", "hunter2"), |site| site.cli("worker"));
        assert!(!outcome.expect(2, &["localhost"]).err.contains("hunter2"));
    }
    assert_eq!(site.run(CALLS, "", calls(20, 0)).value(0), json!(names(20)));
}
