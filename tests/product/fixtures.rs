//! Runs that were stored in each format. Every later version must open and resume them, so never regenerate one:
//! add a folder for the new format, with `tests/fixtures/record`.

use std::path::PathBuf;

use serde_json::json;

use crate::harness::{BROKER, Site};
use crate::models::{prompt, with_model};
use crate::servers::{Server, repository};

const FORMATS: [&str; 2] = ["format-1", "format-2"];

fn fixture(format: &str, file: &str) -> PathBuf {
    repository().join("tests/fixtures").join(format).join(file)
}

/// The files are given an old time, since a local run must outlast it.
fn local_site_with(format: &str, files: &[&str]) -> Site {
    let mut site = Site::local();
    site.namespace = "default".into();
    std::fs::create_dir_all(site.path(".fanfold/default")).unwrap();
    for file in files {
        let copy = site.path(".fanfold/default").join(file);
        std::fs::copy(fixture(format, file), &copy).unwrap();
        std::fs::File::open(copy).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    site
}

fn check(site: &mut Site, format: &str) {
    site.staff();
    let rows = json!([{"id": "007", "calls": ["007a", "007b"], "_error": null}, {"id": "8", "calls": ["8a", "8b"], "_error": null}]);
    assert_eq!(json!(site.cli("result finished").rows(0)), rows);
    assert_eq!(site.status("unfinished")["state"], "paused");
    assert_eq!(json!(site.cli("resume unfinished").rows(0)), rows);
    // Later formats know that their answers came from another address than the witness's.
    if format == "format-1" {
        let workflow =
            "steps: {calls: {for_each: [a, b], http: {service: witness, query: {id: '{{ input.id }}{{ item }}'}}}}";
        assert_eq!(json!(site.each(workflow, "t.csv --reuse finished", "id\n007\n8\n").rows(0)), rows);
    }
    assert_eq!(site.witness.ids(), ["8b"]);
}

#[test]
fn runs_stored_in_sqlite_open_and_resume() {
    for format in FORMATS {
        check(&mut local_site_with(format, &["finished.sqlite", "unfinished.sqlite"]), format);
    }
}

#[test]
fn runs_stored_in_redis_open_and_resume() {
    for format in FORMATS {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(fixture(format, "dump.rdb"), folder.path().join("dump.rdb")).unwrap();
        let redis = Server::redis(&["--appendonly", "no", "--dir", folder.path().to_str().unwrap()]);
        let mut site = Site::on(redis, &BROKER);
        (site.namespace, site.settings.0, site.lease) = ("default".into(), "retention = 'never'".into(), "3s");
        check(&mut site, format);
    }
}

/// This run paused before its last item. It has all that later rules would refuse or render otherwise: `1.0` as an
/// integer, a tested cell, a plan with two sections of one name, chat parts as a prompt, and an action as a fallback.
#[test]
fn a_run_of_format_1_keeps_the_rules_that_its_items_were_paid_under() {
    let mut site = local_site_with("format-1", &["rules.sqlite"]);
    with_model(&mut site, "");
    assert_eq!(site.cli("resume rules").rows(0)[0]["parts"], json!(["one", "three"]));
    assert_eq!(Vec::from_iter(site.witness.calls().iter().map(prompt)), ["last"]);
}

#[test]
fn a_run_in_an_unknown_format_is_paused_and_left_alone() {
    let mut site = Site::fleet();
    site.write("w.yaml", "steps: {a: {value: 1}}");
    site.cli("run w.yaml --id r --detach").expect(0, &[]);
    let key = format!("fanfold:{{{}}}:run:r", site.namespace);
    let spec = site.redis::<String>(&["HGET", &key, "spec"]).replace("\"format\":2", "\"format\":99");
    site.redis::<()>(&["HSET", &key, "spec", &spec]);
    site.staff();
    site.cli("result r").expect(3, &["format 99", "upgrade"]);
}

/// Each of its steps would now be refused: it orders text against numbers, and votes without a reviewer that failed.
#[test]
fn a_run_of_format_1_keeps_the_results_of_its_comparisons_and_votes() {
    let mut site = local_site_with("format-1", &["conditions.sqlite"]);
    let before = site.cli("result conditions").rows(4);
    assert_eq!(before[0]["after"], json!([1, false]));
    assert!(site.cli("show conditions 0").out.contains("sleep.then: [1,false]"));
    assert_eq!(site.cli("resume conditions").rows(4), before);
}
