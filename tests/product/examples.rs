//! Everything in `examples/` gives what the manual says it does.

use serde_json::{Value, json};

use crate::harness::{Outcome, Site};
use crate::in_both_modes;
use crate::models::{says, with_model};
use crate::servers::repository;

pub fn link_examples(site: &Site) {
    if !site.path("examples").exists() {
        std::os::unix::fs::symlink(repository().join("examples"), site.path("examples")).unwrap();
    }
}

fn example(site: &mut Site, line: &str) -> Outcome {
    site.staff();
    link_examples(site);
    site.cli(&format!("run examples/{line}")).expect(0, &[])
}

/// A provider with a valid answer for each of the examples' schemas.
pub fn with_obliging_model(site: &mut Site) {
    with_model(site, "");
    site.witness.answer(|call| {
        let properties = &call.body["response_format"]["json_schema"]["schema"]["properties"];
        match properties.as_object().map(|properties| properties.keys().next().unwrap().as_str()) {
            None => says("text"),
            Some("sections") => says(json!({"sections": [{"name": "a", "description": "b"}]})),
            Some("reason") => says(json!({"reason": "why", "flagged": true})),
            Some(_) => says(json!({"value": if properties["value"]["type"] == "array" { json!(["topic"]) } else { json!("neutral") }})),
        }
    });
}

in_both_modes! {
    fn the_model_free_examples_run(site) {
        let tickets = example(site, "tickets.yaml --each examples/tickets.csv").rows(0);
        assert_eq!((tickets.len(), &tickets[0]["words"], &tickets[0]["order"]), (10, &json!(15), &json!("A-10442")));
        assert_eq!(tickets[1]["fingerprint"], tickets[5]["fingerprint"]);

        assert!(example(site, "question.yaml").out.starts_with("1. On 'Can I export my data': see the handbook.\n2. On 'How"));
        assert_eq!(example(site, "question.yaml --set question=Why?").out, "On 'Why': see the handbook.\n");
        assert_eq!(example(site, "question.yaml --set question=?").out, "There is nothing to answer.\n");

        for (estimates, last_to_start) in [(false, "sections[2]"), (true, "sections[0]")] {
            let story = example(site, &format!("story.yaml --set estimates={estimates} --events story.jsonl"));
            assert_eq!(story.out, "The lighthouse went dark. The keeper climbed the stairs. By dawn every boat was home.\n");
            let events = crate::harness::json_lines(&site.read("story.jsonl"));
            assert_eq!(events.iter().rfind(|line| line["event"] == "started").unwrap()["path"], last_to_start);
        }

        let outage = "[handbook] Outages are credited.\n[status page] No answer.\n[account] On the business plan.\n";
        assert_eq!(example(site, "outage.yaml").out, outage);
        assert_eq!(example(site, "vote.yaml").value(0)["reasons"], json!(["SQL is built from text", "input is not validated"]));
        assert_eq!(
            example(site, "article.yaml").value(0),
            json!({"summary": "The crew splashed down safely.", "topics": ["splashed", "safely", "called", "flight", "success"], "sentiment": "positive", "reading_seconds": 3})
        );
        assert!(example(site, "article.yaml --set language=French").out.contains("French"));
    }
}

#[test]
fn the_examples_with_models_and_handlers_run() {
    let mut site = Site::local();
    with_obliging_model(&mut site);
    assert_eq!(example(&mut site, "models/support.yaml").out, "text\n");
    assert_eq!(example(&mut site, "models/security.yaml").value(0)["flags"], 3);
    let rows = example(&mut site, "models/enrich.yaml --each examples/tickets.csv --set language=French").rows(0);
    assert!(
        rows.iter()
            .all(|row| row["sentiment"] == "neutral" && row["topics"][0] == "topic" && row["translation"] == "text")
    );
    let scored =
        example(&mut site, "handler/score.yaml --each examples/tickets.csv --config examples/handler/fanfold.toml");
    assert_eq!(scored.rows(0)[0]["score"], 15);
}

#[test]
fn the_shipped_schema_is_current_and_tells_good_workflows_from_bad() {
    let mut site = Site::local();
    let schema = site.cli("schema").out;
    assert!(
        schema == std::fs::read_to_string(repository().join("docs/workflow.schema.json")).unwrap(),
        "run `fanfold schema > docs/workflow.schema.json`"
    );
    let validator = jsonschema::validator_for(&serde_json::from_str(&schema).unwrap()).unwrap();
    let files = ["examples", "examples/parts", "examples/models", "examples/handler"]
        .into_iter()
        .flat_map(|folder| repository().join(folder).read_dir().unwrap());
    for path in files
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "yaml"))
    {
        let workflow: Value = serde_saphyr::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
        validator.validate(&workflow).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    }
    assert!(
        !validator.is_valid(&json!({"steps": {"a": {"retyr": 3}}}))
            && !validator.is_valid(&json!({"steps": {"a": {"sleep": {}}}}))
    );
}

#[test]
fn a_graph_shows_steps_groups_and_waits() {
    let mut site = Site::local();
    site.write("w.yaml", "steps: {end: {value: 1}, b: {steps: {c: {repeat: 2, sleep: {for: 1s, then: '{{ end }}'}}}}}");
    let expected = "flowchart TD\n  n1(\"end<br/>value\")\n  subgraph n2[\"b<br/>steps\"]\n    n3[[\"c<br/>sleep, repeat\"]]\n  end\n  n1 --> n2\n";
    assert_eq!(site.cli("graph w.yaml").out, expected);
}
