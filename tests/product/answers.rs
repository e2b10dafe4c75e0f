//! Replies as real servers send them.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::Site;
use crate::models::{ASK, LABEL, completion, prompt, refuses, says, with_model};
use crate::witness::Reply;

fn with_schema(schema: Value) -> String {
    json!({"steps": {"a": {"retry": {"backoff": "1ms"}, "llm": {"prompt": "Go", "schema": schema}}}, "output": "{{ a }}"})
        .to_string()
}

#[test]
fn a_whole_answer_is_taken_and_bought_once() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let parts = json!([{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "go"}, {"type": "text", "text": "od"}]);
    let raw = |content: &str| {
        Reply::bytes(
            "application/json",
            format!(r#"{{"id": "\udc00", "choices": [{{"message": {{"content": "{content}"}}}}]}}"#),
        )
    };
    for (workflow, reply, answer) in [
        (ASK, completion(json!({"content": "good"}), "eos"), json!(["good"])),
        (ASK, completion(json!({"content": "good"}), "END_TURN"), json!(["good"])),
        (ASK, completion(json!({"content": parts}), "stop"), json!(["good"])),
        (ASK, says("It is fine.\n</think>\n\ngood"), json!(["good"])),
        (ASK, raw(r"cut \ud83d"), json!(["cut \u{fffd}"])),
        (LABEL, says("<think>```\"bad\"```</think>Sure:\n```json\n{\"value\": \"good\"}\n```\nDone."), json!("good")),
        (&with_schema(json!({"type": "string"})), raw(r#"\"cut \\ud83d\""#), json!("cut \u{fffd}")),
        (&with_schema(json!({"type": "string"})), says(json!({"value": "a</think>b"})), json!("a</think>b")),
    ] {
        let before = site.witness.count();
        site.witness.answer(move |_| reply.clone());
        assert_eq!(site.run(workflow, "", json!(["x"])).value(0), answer);
        assert_eq!(site.witness.count(), before + 1);
    }
}

#[test]
fn an_answer_that_is_not_whole_is_never_a_result() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let (half, error) = (json!({"content": "half an ans"}), json!({"code": 502, "message": "Upstream died"}));
    let using = |usage: Value| Reply::json(json!({"choices": [{"message": half}], "usage": usage}));
    for (reply, code) in [
        (Reply::json(json!({"error": error, "choices": [{"message": half}]})), "502"),
        (Reply::json(json!({"choices": [{"message": half, "error": error}]})), "502"),
        (using(json!({"prompt_tokens": 5, "completion_tokens": 51})), "cut_off"),
        (using(json!({"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 55})), "cut_off"),
        (completion(json!({"content": "go"}), "repetition"), "cut_off"),
        (completion(json!({"content": "as long as its cap"}), ""), "cut_off"),
        (says("<think>and so"), "cut_off"),
        (says("<think>hm</think>"), "empty_answer"),
        (completion(json!({"content": [{"type": "refusal", "refusal": "No."}]}), "stop"), "refusal"),
    ] {
        site.witness.answer(move |_| reply.clone());
        site.run(ASK, "", json!(["x"])).expect(1, &[code]);
    }
}

#[test]
fn a_wrong_format_and_a_providers_own_refusal_of_the_answer_are_asked_again() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.witness.answer(|call| match call.number {
        0 => says(json!({"value": "last Tuesday"})),
        1 => refuses(400, "json_validate_failed", "Failed to generate JSON."),
        _ => says(json!({"value": "2027-01-05"})),
    });
    assert_eq!(site.eval(&with_schema(json!({"type": "string", "format": "date"}))), "2027-01-05");
    let calls = site.witness.calls();
    assert_eq!(calls[0].body["response_format"]["json_schema"]["strict"], true);
    assert!(prompt(&calls[1]).contains("date") && prompt(&calls[2]).contains("Failed to generate"));
}

#[test]
fn chat_parts_are_never_sent_as_text() {
    let mut site = Site::local();
    with_model(&mut site, "");
    site.write("w.yaml", "steps: {a: {llm: {prompt: [{type: image_url, image_url: {url: '{{ input.url }}'}}]}}}");
    site.cli("check w.yaml").expect(2, &["chat parts", "tojson"]);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    site.run("steps: {a: {llm: {prompt: '{{ input }}'}}}", "", messages.clone()).expect(1, &["chat parts"]);
    assert_eq!(site.witness.count(), 0);
    site.run("steps: {a: {llm: {prompt: '{{ input | tojson }}'}}}", "", messages).expect(0, &[]);
}

#[test]
fn a_plan_keeps_a_namesake_that_differs_and_show_lists_what_it_dropped() {
    let mut site = Site::local();
    with_model(&mut site, "");
    let sections = [("Tax", "In France"), ("tax", "In Spain"), ("TAX", " in  france"), ("Conclusion", "Sum up")];
    let sections = sections.map(|(name, description)| json!({"name": name, "description": description}));
    let kept = json!({"p": sections[..2]});
    site.witness.answer(move |_| says(json!({"sections": sections})));
    assert_eq!(site.run("steps: {p: {plan: {goal: Why?}}}", "--id r", Value::Null).value(0), kept);
    let shown = site.cli("show r p").out;
    assert!(shown.contains(r#"dropped as a repeat: {"name":"TAX""#) && shown.contains("dropped as padding"), "{shown}");
}

#[test]
fn a_service_is_unpacked_and_decoded_and_bytes_fail() {
    let mut site = Site::local();
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(b"[1]").unwrap();
    let packed = packer.finish().unwrap();
    for (reply, result) in [
        (Reply::bytes("application/json", packed.clone()).header("content-encoding", "gzip"), Some(json!([1]))),
        (Reply::bytes("text/plain; charset=latin1", *b"caf\xe9"), Some(json!("café"))),
        (Reply::bytes("image/svg+xml", "<svg/>"), Some(json!("<svg/>"))),
        (Reply::bytes("application/json", r#""cut \ud83d""#), Some(json!("cut \u{fffd}"))),
        (Reply::bytes("application/gzip", packed), None),
        (Reply::bytes("text/plain", *b"caf\xe9"), None),
        (Reply::bytes("application/octet-stream", "a\0b"), None),
        (Reply::bytes("application/pdf", "%PDF-1.4"), None),
    ] {
        site.witness.answer(move |_| reply.clone());
        let outcome = site.run("steps: {a: {http: {service: witness}}}", "", Value::Null);
        match result {
            Some(result) => assert_eq!(outcome.value(0)["a"], result),
            None => drop(outcome.expect(1, &["invalid_output", "binary"])),
        }
    }
}

#[test]
fn a_redirect_is_followed_only_if_the_request_stays_as_it_was() {
    let mut site = Site::local();
    site.witness.answer(|call| match call.path[1..].parse() {
        Ok(status) => Reply::json(json!("moved")).status(status).header("location", "/new"),
        Err(_) => Reply::json(call.body.clone()),
    });
    let sending = |method, status| {
        format!("steps: {{a: {{http: {{service: witness, method: {method}, path: /{status}, json: 7}}}}}}")
    };
    for (method, status) in [("POST", 301), ("POST", 302), ("POST", 303), ("PUT", 303)] {
        site.run(&sending(method, status), "", Value::Null).expect(1, &["http_status", "redirect"]);
    }
    assert_eq!(site.witness.count(), 4);
    for (method, status) in [("POST", 307), ("POST", 308), ("PUT", 301)] {
        assert_eq!(site.eval(&sending(method, status)), json!({"a": 7}));
    }
}
