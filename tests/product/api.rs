//! The HTTP API and the page.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{CALLS, Site, calls, names};
use crate::servers::free_port;

/// A fleet that offers `calls`, over HTTP and on the queue named after its namespace.
pub fn offering(mut site: Site) -> Site {
    site.write("calls.yaml", format!("input: {{ids: {{type: array}}, ms: {{}}}}{CALLS}"));
    site.settings.1 +=
        &format!("\n[workflows.calls]\nfile = 'calls.yaml'\nqueue = '{0}'\nresults = '{0}.results'", site.namespace);
    site
}

fn ask(site: &Site, head: &str, body: Value) -> (u16, Value) {
    let (status, text) = site.orchestrators.last().unwrap().request(head, &body.to_string()).unwrap();
    (status, serde_json::from_str(&text).unwrap_or(text.into()))
}

fn new_run(id: &str, count: usize) -> Value {
    json!({"workflow": "calls", "id": id, "input": calls(count, 0)})
}

#[test]
fn a_standby_takes_lists_controls_and_erases_runs() {
    let mut site = offering(Site::fleet());
    site.staff();
    for _ in 0..2 {
        site.write("calls.yaml", site.read("calls.yaml") + "# An edit does not make a repeated request another one.\n");
        site.orchestrator();
        let (status, run) = ask(&site, "POST /v1/runs?wait=60s", new_run("done", 3));
        assert_eq!((status, &run["result"], site.witness.count()), (200, &json!(names(3)), 3));
    }
    site.witness.answer(|call| call.echo().held());
    assert_eq!(ask(&site, "POST /v1/runs?wait=10ms", new_run("held", 2)).0, 202);
    site.witness.wait_for_open(2);
    ask(&site, "POST /v1/runs/held/cancel", Value::Null);
    assert_eq!(ask(&site, "GET /v1/runs/held?wait=60s", Value::Null).1["error"]["code"], "cancelled");
    site.witness.release();
    ask(&site, "POST /v1/runs/held/resume", Value::Null);
    assert_eq!(ask(&site, "GET /v1/runs/held?wait=60s", Value::Null).1["result"], json!(names(2)));

    let (_, page) = ask(&site, "GET /v1/runs?limit=1", Value::Null);
    let (_, last) = ask(&site, &format!("GET /v1/runs?limit=1&before={}", page["next"].as_str().unwrap()), Value::Null);
    assert_eq!(
        [&page["runs"][0]["id"], &last["runs"][0]["id"], &last["next"]],
        [&json!("held"), &json!("done"), &Value::Null]
    );
    assert_eq!(ask(&site, "DELETE /v1/runs/held", Value::Null).0, 204);

    for (head, body, status, code) in [
        ("GET /v1/runs/held", Value::Null, 404, "unknown_run"),
        ("GET /v1/run", Value::Null, 404, "unknown_path"),
        ("POST /v1/runs", new_run("done", 4), 409, "conflict"),
        ("POST /v1/runs", json!({"workflow": "../calls.yaml"}), 404, "unknown_workflow"),
        ("POST /v1/runs", json!({"workflow": "calls", "input": {"ids": 1}}), 400, "invalid_input"),
        ("POST /v1/runs", json!({"workflow": "calls", "inptu": 1}), 400, "bad_request"),
        ("POST /v1/runs?wait=soon", new_run("other", 1), 400, "bad_request"),
        ("POST /v1/runs", json!("x".repeat(8 << 20)), 413, "too_large"),
    ] {
        let (got, problem) = ask(&site, head, body);
        assert_eq!((got, &problem["code"]), (status, &json!(code)), "{head}");
    }
}

#[test]
fn events_stream_to_the_end_and_resume_after_an_id() {
    let mut site = offering(Site::fleet());
    site.staff();
    ask(&site, "POST /v1/runs", new_run("r", 2));
    let lines = |head: &str, field: &str| {
        let (status, text) = site.orchestrators[0].request(&format!("GET /v1/runs/r/events{head}"), "").unwrap();
        (status, Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix(field)).map(str::to_owned)))
    };
    let ((_, events), (_, ids)) = (lines("", "data: "), lines("", "id: "));
    assert!(events.len() == 4 && events[3].contains("succeeded"));
    assert_eq!(lines(&format!("\nLast-Event-ID: {}", ids[1]), "data: "), (200, events[2..].to_vec()));
    assert_eq!(lines(&format!("\nLast-Event-ID: {}", ids[3]), "data: ").0, 204);
}

#[test]
fn the_api_needs_its_token_or_else_loopback_and_refuses_other_sites() {
    let mut site = Site::fleet();
    let status = |site: &Site, head: &str| ask(site, head, Value::Null).0;
    site.orchestrator();
    for (header, expected) in [
        ("Accept: */*", 200),
        ("Origin: https://other.example", 403),
        ("Host: other.example", 403),
        ("Sec-Fetch-Site: cross-site", 403),
    ] {
        assert_eq!(status(&site, &format!("GET /v1/runs\n{header}")), expected, "{header}");
    }

    let port = free_port();
    let mut exposed = site.spawn(&format!("orchestrator --listen 0.0.0.0:{port}"));
    exposed.port = port;
    exposed.wait_for_ready(true);
    site.orchestrators.push(exposed);
    assert_eq!(["GET /", "GET /v1/runs", "GET /openapi.json"].map(|head| status(&site, head)), [403, 403, 200]);

    site.with_env("FANFOLD_API_TOKEN", "sesame".into(), Site::orchestrator);
    let basic = "Authorization: Basic dTpzZXNhbWU=";
    let from_elsewhere = format!("{basic}\nOrigin: https://other.example");
    for (header, expected) in [
        ("Accept: */*", 401),
        ("Authorization: Bearer wrong", 401),
        ("Authorization: Bearer sesame", 200),
        (basic, 200),
        (&from_elsewhere, 403),
    ] {
        assert_eq!(
            ["/", "/v1/runs"].map(|path| status(&site, &format!("GET {path}\n{header}"))),
            [expected; 2],
            "{header}"
        );
    }
    assert_eq!(["GET /metrics", "GET /healthz", "GET /openapi.json"].map(|head| status(&site, head)), [200; 3]);
}

fn in_a_browser(site: &mut Site, path: &str) -> String {
    let mut chromium = Command::new("chromium");
    chromium.args(
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"
            .split(' '),
    );
    chromium
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", site.path("browser").display()));
    chromium.arg(format!("http://127.0.0.1:{}{path}", site.orchestrators[0].port));
    site.spawn_with(&mut chromium).finish().expect(0, &[]).out
}

#[test]
fn the_page_draws_runs_retries_and_the_critical_path_and_keeps_text_as_text() {
    let mut site = Site::fleet();
    site.witness.answer(|call| match call.id() {
        "flaky" => crate::witness::Reply::bytes("text/html", "\"><img src=x onerror=alert(1)>").status(503),
        _ => call.echo(),
    });
    let workflow = r#"
        name: <b>bold</b>
        steps:
          first: {retry: {attempts: 2, backoff: 20ms}, fallback: 1, http: {service: witness, query: {id: flaky}}}
          many: {repeat: 400, sleep: {for: 0s}}
          last: {needs: [first], sleep: {for: 1500ms}}
    "#;
    site.run(workflow, "--id r", Value::Null).expect(0, &[]);
    let overview = in_a_browser(&mut site, "/");
    assert!(
        overview.contains("&lt;b&gt;bold")
            && overview.contains("href=\"runs/r\"")
            && overview.contains("0 of 32 slots"),
        "{overview}"
    );
    assert_eq!(overview.matches("service.witness × 64").count(), 2);

    let timeline = in_a_browser(&mut site, "/runs/r");
    assert!(
        timeline.contains("300 of 402 items")
            && timeline.contains("<span class=\"retried\"")
            && timeline.contains("<span class=\"failed\"")
    );
    let (_, critical) = site.orchestrators[0].request("GET /runs/r?critical=true", "").unwrap();
    assert!(
        critical.matches("class=\"bar critical\"").count() == 2
            && critical.contains(">first<")
            && critical.contains(">last<")
    );
    assert!(critical.contains("&lt;img") && !critical.contains("<img"));
}
