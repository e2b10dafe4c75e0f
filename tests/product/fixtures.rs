//! Runs that were stored in each format. Every later version must open and resume them, so never regenerate one:
//! add a folder for the new format, with `tests/fixtures/record`.

use serde_json::json;

use crate::harness::{BROKER, Site};
use crate::servers::{Server, repository};

fn check(site: &mut Site) {
    site.namespace = "default".into();
    site.staff();
    let rows = json!([{"id": "007", "calls": ["007a", "007b"], "_error": null}, {"id": "8", "calls": ["8a", "8b"], "_error": null}]);
    assert_eq!(json!(site.cli("result finished").rows(0)), rows);
    assert_eq!(site.status("unfinished")["state"], "paused");
    assert_eq!(json!(site.cli("resume unfinished").rows(0)), rows);
    assert_eq!(site.witness.ids(), ["8b"]);
}

#[test]
fn runs_stored_in_sqlite_open_and_resume() {
    let mut site = Site::local();
    std::fs::create_dir_all(site.path(".fanfold/default")).unwrap();
    for file in ["finished.sqlite", "unfinished.sqlite"] {
        std::fs::copy(
            repository().join("tests/fixtures/format-1").join(file),
            site.path(".fanfold/default").join(file),
        )
        .unwrap();
    }
    site.settings.0 = "retention = '100y'".into();
    check(&mut site);
}

#[test]
fn runs_stored_in_redis_open_and_resume() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(repository().join("tests/fixtures/format-1/dump.rdb"), folder.path().join("dump.rdb")).unwrap();
    let mut site = Site::on(Server::redis(&["--appendonly", "no", "--dir", folder.path().to_str().unwrap()]), &BROKER);
    (site.settings.0, site.lease) = ("retention = '100y'".into(), "3s");
    check(&mut site);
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
