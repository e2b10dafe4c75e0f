//! The commands, workflows and settings that the manual shows work as they are written.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::examples::{link_examples, with_obliging_model};
use crate::harness::{BROKER, Outcome, Site, json_lines};
use crate::servers::{free_port, repository};

const SHOWN_ADDRESS: &str = "127.0.0.1:9400";

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository().join(page)).unwrap();
    let opening = format!("```{language}\n");
    let blocks = Vec::from_iter(text.split(&opening).skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.into())));
    assert!(!blocks.is_empty(), "{page} has no {language}");
    blocks
}

/// Runs lines in a shell that has `fanfold` and the examples. Each must succeed.
fn type_in(site: &mut Site, lines: &str) -> Outcome {
    link_examples(site);
    let installed = Path::new(env!("CARGO_BIN_EXE_fanfold")).parent().unwrap().display();
    let script = format!("PATH='{installed}':$PATH; trap 'for job in $(jobs -p); do kill -9 $job; done' EXIT\n{lines}");
    site.spawn_with(Command::new("bash").args(["-ec", &script])).finish().expect(0, &[])
}

#[test]
fn the_readme_enriches_a_table_and_shows_a_workflow_that_runs() {
    let mut site = Site::local();
    with_obliging_model(&mut site);
    let first = blocks("README.md", "sh")[0].lines().next().unwrap().replace("cargo run --", "fanfold");
    assert_eq!(type_in(&mut site, &first).rows(0).len(), 10);
    assert_eq!(site.run(&blocks("README.md", "yaml")[0], "", json!({"question": "Why?"})).value(0), "text");
}

#[test]
fn the_guide_can_be_followed() {
    let (mut site, workflows) = (Site::local(), blocks("docs/guide.md", "yaml"));
    site.write("hello.yaml", &workflows[0]);
    assert!(type_in(&mut site, &blocks("docs/guide.md", "sh")[0]).out.ends_with("HELLO, FLEET\n"));
    let [_, branches, merge, failures, vote] = &workflows[..] else { panic!("the guide has other workflows") };
    assert_eq!(site.eval(branches), "You have used 82% of the business plan.");
    assert_eq!(site.eval(merge), "about export, about retention, about billing");
    assert_eq!(site.run(failures, "", json!(null)).value(4), json!({"status": "unknown", "failed": ["checks[1]"]}));
    assert_eq!(site.eval(vote)["reasons"], json!(["unchecked input"]));
}

#[test]
fn a_table_goes_from_a_first_look_to_the_final_file() {
    let mut site = Site::local();
    with_obliging_model(&mut site);
    site.env.push(("FANFOLD_PROVIDERS__DEFAULT__PRICE__OUTPUT", "0.6".into()));
    type_in(&mut site, &blocks("docs/batches.md", "sh")[0]);
    assert_eq!(site.read("enriched.csv").matches(",neutral,").count(), 10);
}

#[test]
fn a_fleet_can_be_started_by_hand() {
    let mut site = Site::fleet();
    let lines = blocks("docs/deploying.md", "sh")[0]
        .replace("redis://127.0.0.1:6379", &site.redis.as_ref().unwrap().url())
        .replace("amqp://127.0.0.1:5672", &BROKER.url())
        .replace(SHOWN_ADDRESS, &format!("127.0.0.1:{}", free_port()));
    assert_eq!(type_in(&mut site, &lines).out.matches("\"fingerprint\"").count(), 10);
}

#[test]
fn a_named_workflow_answers_curl() {
    let mut site = Site::fleet();
    site.write("enrich.yaml", "steps: {loud: {value: '{{ input.text | upper }}'}}");
    site.settings.1 = blocks("docs/api.md", "toml").remove(0);
    site.orchestrator();
    let address = format!("127.0.0.1:{}", site.orchestrators[0].port);
    let answer = type_in(&mut site, &blocks("docs/api.md", "sh")[0].replace(SHOWN_ADDRESS, &address));
    assert_eq!(json_lines(&answer.out)[0]["result"], json!({"loud": "HELLO"}));
}

#[test]
fn the_settings_shown_are_accepted() {
    let mut site = Site::local();
    site.write("shown.toml", blocks("docs/configuration.md", "toml").concat());
    site.cli("runs --config shown.toml").expect(0, &[]);
}
