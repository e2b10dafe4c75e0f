//! Metrics, logs, traces, the live cap and `doctor`.

use std::io::Write;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{CALLS, Site, calls, json_lines, names};
use crate::models::{says, with_model};
use crate::servers::{free_port, repository, until};
use crate::witness::{Reply, Witness};

fn shipped(path: &str) -> Value {
    serde_saphyr::from_str(&std::fs::read_to_string(repository().join("deploy").join(path)).unwrap()).unwrap()
}

fn values_of(key: &str, within: &Value) -> Vec<String> {
    match within {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, value)| {
                value.as_str().filter(|_| name == key).map_or_else(|| values_of(key, value), |text| vec![text.into()])
            })
            .collect(),
        Value::Array(items) => items.iter().flat_map(|item| values_of(key, item)).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn prometheus_has_data_for_every_dashboard_alert_and_scaler_query() {
    let mut site = Site::fleet();
    with_model(&mut site, "");
    site.witness.answer(|call| match call.number {
        0 => says("").status(429).header("retry-after", 0),
        1 => says("").status(400),
        _ => says("text"),
    });
    site.run("steps: {a: {repeat: 3, on_error: continue, llm: {prompt: x}}}", "-j 1", Value::Null).expect(4, &[]);
    let targets = Vec::from_iter(
        site.orchestrators.iter().chain(&site.workers).map(|process| format!("127.0.0.1:{}", process.port)),
    );
    let scrapes = json!({"global": {"scrape_interval": "500ms"}, "scrape_configs": [{"job_name": "fanfold", "static_configs": [{"targets": targets, "labels": {"namespace": "fanfold"}}]}]});
    site.write("prometheus.yml", scrapes.to_string());
    let port = free_port();
    let listen = format!("--web.listen-address=127.0.0.1:{port}");
    let mut prometheus = site.spawn_with(Command::new("prometheus").args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &listen,
    ]));
    prometheus.port = port;

    let dashboard = values_of("expr", &shipped("grafana/dashboard.json")).into_iter().map(|query| {
        query.replace("$__rate_interval", "1m").replace("$__range", "1h").replace("$namespace", "fanfold")
    });
    // A condition that is false gives nothing, unless it is asked for as a boolean.
    let alerts = values_of("expr", &shipped("prometheus/alerts.yml")).into_iter().map(|query| {
        [" > ", " < ", " == "].iter().fold(query, |query, test| query.replace(test, &format!("{test}bool ")))
    });
    let queries = Vec::from_iter(dashboard.chain(alerts).chain(values_of("query", &shipped("kubernetes/scaler.yaml"))));
    assert!(queries.len() > 20);
    for query in queries {
        let request = format!("GET /api/v1/query?query={}", fanfold_common::action::percent_encode(&query));
        until(&format!("`{query}` has data"), || {
            prometheus.request(&request, "").filter(|(_, answer)| answer.contains("\"value\":"))
        });
    }

    for metrics in
        [&site.orchestrators[0], &site.workers[0]].map(|process| process.request("GET /metrics", "").unwrap().1)
    {
        let mut lint = site.spawn_with(Command::new("promtool").args(["check", "metrics"]));
        lint.child.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
        lint.finish().expect(0, &[]);
    }
    for (command, file) in [(["test", "rules"], "alerts.test.yml"), (["check", "config"], "prometheus.yml")] {
        site.spawn_with(Command::new("promtool").args(command).arg(repository().join("deploy/prometheus").join(file)))
            .finish()
            .expect(0, &[]);
    }
}

#[test]
fn the_live_cap_outlasts_a_restart_and_bounds_the_slots_wanted() {
    let mut site = Site::fleet();
    site.cap = 2;
    site.witness.answer(|call| call.echo().held());
    site.orchestrator();
    let run = site.begin(CALLS, "", calls(20, 0));
    let wants = |site: &Site, slots| {
        until(&format!("{slots} are wanted"), || {
            (site.orchestrators[0].metric("slots_wanted{queue=\"service.witness\"}") == slots).then_some(())
        })
    };
    wants(&site, 2.0);
    assert_eq!(site.cli("limit 7").out, "7\n");
    site.orchestrators[0].signal(Signal::TERM);
    site.orchestrators.remove(0).finish().expect(0, &[]);
    site.orchestrator();
    wants(&site, 7.0);
    site.worker("");
    site.witness.wait_for_open(7);
    assert_eq!(site.cli("limit --reset").out, "2\n");
    site.witness.release();
    assert_eq!((run.finish().value(0), site.witness.peak()), (json!(names(20)), 7));
}

#[test]
fn logs_name_the_item_and_a_run_is_one_trace_and_neither_holds_data() {
    let (mut site, collector) = (Site::fleet(), Witness::start());
    collector.answer(|_| Reply::bytes("application/x-protobuf", ""));
    site.env.extend([
        ("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.clone()),
        ("FANFOLD_LOG_FORMAT", "json".into()),
        ("FANFOLD_LOG", "debug".into()),
    ]);
    site.witness.refuse(&["private2"]);
    site.run(CALLS, "--id r -j 1", json!({"ids": ["private1", "private2"], "ms": 0})).expect(1, &[]);
    let daemons = Vec::from_iter(site.orchestrators.drain(..).chain(site.workers.drain(..)));
    let logs = String::from_iter(
        daemons.into_iter().inspect(|process| process.signal(Signal::TERM)).map(|process| process.finish().err),
    );
    let failure = json_lines(&logs).into_iter().find(|line| line["code"] == "http_status").unwrap();
    assert_eq!([&failure["run"], &failure["path"], &failure["attempt"]], [&json!("r"), &json!("calls[1]"), &json!(1)]);

    let exported =
        String::from_iter(collector.calls().iter().flat_map(|call| &call.bytes).map(|byte| format!("{byte:02x}")));
    let parents = Vec::from_iter(
        site.witness
            .calls()
            .iter()
            .map(|call| Vec::from_iter(call.header("traceparent").split('-').map(str::to_owned))),
    );
    assert!(parents[0][1] == parents[1][1] && parents.iter().all(|parent| exported.contains(&parent[2])));
    assert_eq!(exported.matches(&parents[0][1]).count(), 3, "the run's span and its two items'");
    assert!(
        !logs.contains("private")
            && !collector.calls().iter().any(|call| String::from_utf8_lossy(&call.bytes).contains("private"))
    );
}

#[test]
fn doctor_names_what_is_missing() {
    let mut site = Site::fleet();
    with_model(&mut site, "");
    site.witness.answer(|_| Reply::json(json!({})).status(401));
    let printed = site.cli("doctor").expect(1, &[]).out;
    assert!(["fanfold orchestrator", "fanfold worker", "401"].iter().all(|words| printed.contains(words)), "{printed}");
    site.staff();
    site.witness.answer(|_| Reply::json(json!({"data": [{"id": "m"}]})));
    let printed = site.cli("doctor").expect(0, &[]).out;
    assert!(printed.contains("it serves m") && printed.contains("it went through the fleet"), "{printed}");
    assert_eq!(site.cli("runs --json").value(0), json!([]));
    assert!(site.witness.calls().iter().all(|call| call.path == "/v1/models"));

    site.witness.answer(|_| Reply::json(json!({})).status(401));
    site.run("steps: {a: {llm: {prompt: x}}}", "--id stuck", json!(null)).expect(3, &[]);
    let without_the_key = site.with_env("TEST_SECRET", String::new(), |site| site.cli("doctor")).expect(0, &[]).out;
    assert!(without_the_key.contains("skipped") && without_the_key.contains("1, such as stuck"), "{without_the_key}");
    let paused = |site: &Site, count: f64| {
        until("the gauge says so", || (site.orchestrators[0].metric("runs_paused") == count).then_some(()))
    };
    paused(&site, 1.0);
    site.cli("delete stuck").expect(0, &[]);
    paused(&site, 0.0);

    site.workers.iter().for_each(|worker| worker.signal(Signal::STOP));
    assert!(site.cli("doctor").expect(1, &[]).out.contains("PROBLEM  a trial item"));
}

#[test]
fn the_shipped_configuration_starts_a_fleet() {
    let mut site = Site::fleet();
    site.env.extend([
        ("FANFOLD_CONFIG", repository().join("deploy/config/fanfold.toml").display().to_string()),
        ("FANFOLD_NAMESPACE", site.namespace.clone()),
    ]);
    site.staff();
    let (status, body) = site.orchestrators[0].request("POST /v1/runs?wait=60s", r#"{"workflow": "hello"}"#).unwrap();
    assert!(status == 200 && body.contains("[\"Hello, world\"]"), "{body}");
}

#[test]
fn templated_queue_names_make_few_series_and_workers_are_wanted_by_their_slots() {
    let mut site = Site::fleet();
    site.witness.answer(|call| call.echo().held());
    site.orchestrator();
    site.worker("--slots 2");
    let waiting = site.begin("steps: {a: {repeat: 500, call: {handler: 'h{{ index }}', with: 1}}}", "", Value::Null);
    let metric = |site: &Site, name: &str, value: f64| {
        until(&format!("{name} is {value}"), || (site.orchestrators[0].metric(name) == value).then_some(()))
    };
    metric(&site, "items_waiting", 500.0);
    let (_, text) = site.orchestrators[0].request("GET /metrics", "").unwrap();
    assert!(text.matches("fanfold_items_waiting{").count() <= 102 && text.contains("queue=\"other\""));
    drop(waiting);
    let id = site.cli("runs --json").value(0)[0]["id"].as_str().unwrap().to_owned();
    site.cli(&format!("delete {id}")).expect(0, &[]);
    metric(&site, "items_waiting", 0.0);
    let _held = site.begin(CALLS, "", calls(19, 0));
    metric(&site, "workers_wanted", 10.0);
}
