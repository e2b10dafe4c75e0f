//! Tables as people save them.

use std::io::Write;

use calamine::{Data, Reader, Xlsx};
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook};
use serde_json::{Value, json};

use crate::harness::Site;

const SHOUT: &str = "steps: {loud: {sleep: {for: 0s, then: '{{ input.text | upper }}'}}}";

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn every_way_of_saving_a_table_reads_like_the_clean_one() {
    let mut site = Site::local();
    let clean = [
        json!({"id": "007", "text": "café, s'il", "loud": "CAFÉ, S'IL", "_error": null}),
        json!({"id": "8", "text": "b", "loud": "B", "_error": null}),
    ];
    for (file, content) in [
        ("t.csv", "\u{feff}id,text\n007,\"café, s'il\"\n8,b".as_bytes()),
        ("t.csv", "id;text\r\n007;café, s'il\r\n8;b\r\n".as_bytes()),
        ("t.csv", "id,text\r007,\"café, s'il\"\r8,b\r".as_bytes()),
        ("t.csv", "sep=;\nid;text\n007;café, s'il\n8;b\n".as_bytes()),
        ("t.CSV", &utf16("id\ttext\r\n007\tcafé, s'il\r\n8\tb\r\n")),
        ("t.csv", "\n id , text ,,\n\n007,\"café, s'il\",,\n,,,\n8,b,,\n\n".as_bytes()),
        ("t.csv", "Tickets, January, 2027\n\nid,text\n007,\"café, s'il\"\n8,b\n".as_bytes()),
        ("t.csv", "Tickets\nid,text\n007,\"café, s'il\"\n8,b\n".as_bytes()),
        ("t.csv", "Text\n\nid,text\n007,\"café, s'il\"\n8,b\n".as_bytes()),
        ("t.csv", "Text,\nid,text\n007,\"café, s'il\"\n8,b\n".as_bytes()),
        ("t.csv --encoding latin1", b"id,text\n007,\"caf\xe9, s'il\"\n8,b\n"),
        ("t.csv", "id, text\n007, \"café, s'il\"\n8,  b\n".as_bytes()),
        ("t.csv", "id,text\n007, \"café, s'il\" \n8, b\n".as_bytes()),
        ("t.csv --spaces skip", "id,text\n007, \"café, s'il\"\n8,b\n".as_bytes()),
        ("t.csv", "id,text,_error\n007,\"café, s'il\",\n8,b,\n".as_bytes()),
        ("t.tsv", "id\ttext\n007\tcafé, s'il\n8\tb\n".as_bytes()),
        ("t.jsonl", "{\"id\":\"007\",\"text\":\"café, s'il\"}\r\n\r\n{\"id\":\"8\",\"text\":\"b\"}".as_bytes()),
        (
            "t.json",
            "[\n{\n \"id\": \"007\",\n \"text\": \"café, s'il\"\n},\n{\"id\":\"8\",\"text\":\"b\"}\n]".as_bytes(),
        ),
    ] {
        site.write(file.split(' ').next().unwrap(), content);
        assert_eq!(
            site.run(SHOUT, &format!("--each {file}"), Value::Null).rows(0),
            clean,
            "{}",
            String::from_utf8_lossy(content)
        );
    }
    site.write("t.csv", "TEXT\none, two\n\"\"\n");
    let rows = site.run(SHOUT, "--each t.csv", Value::Null).rows(0);
    assert_eq!(
        rows,
        [
            json!({"TEXT": "one, two", "loud": "ONE, TWO", "_error": null}),
            json!({"TEXT": "", "loud": "", "_error": null})
        ]
    );
}

#[test]
fn a_bad_or_ambiguous_table_is_refused_by_line_or_column() {
    let mut site = Site::local();
    for (file, content, words) in [
        ("t.csv", &b"id,txet\n1,a\n"[..], &["no column `text`", "did you mean `txet`"][..]),
        ("t.csv", b"id,body\n1,text\n2,b\n", &["no column `text`"]),
        ("t.csv", b"word\ncat\ntext\nfox\n", &["no column `text`"]),
        ("t.csv", b"word\ncat\n\ntext\nfox\n", &["no column `text`"]),
        ("t.csv", b"text,Loud\na,b\n", &["column `loud`"]),
        ("t.csv", b"text,text\na,b\n", &["two columns", "`text_1`"]),
        ("t.csv", b"text\n", &["t.csv has no rows"]),
        ("t.csv", b"id,text\r\n1,\"a\r\nb\"\r\n\r\n2,b,c\r\n", &["line 5 has 3 cells"]),
        ("t.csv", b"id,text\n1,a\n2\n", &["line 3 has 1 cells"]),
        ("t.csv", b"id,text\n1,\"a\n2,b\n", &["line 2", "never closes"]),
        ("t.csv", b"id,text\n1,\"a\n2,\"b\n", &["line 2", "middle of a cell"]),
        ("t.csv", b"id,text\n1,caf\xe9\n", &["line 2", "--encoding"]),
        ("t.jsonl", b"{\"text\": 1}\n\n{\"text\": \n", &["line 3"]),
        ("t.jsonl", b"{\"text\": 1}\n[2]\n", &["line 2", "a list"]),
        ("t.tsv", b"id\ttext\n1\t\"Best\n2\tfine\n3\t12\"\n", &["line 2", "one row or several"]),
        ("t.csv", b"id,text\n1,\"say \\\"hi\\\"\"\n", &["line 2", "--quotes backslash"]),
        ("t.csv", b"id,text,more\n1, \"a, b\"\n2,c,d\n", &["line 2", "--spaces skip"]),
        ("t.tsv", b"id\ttext\n1\t\"a\" b\n2\t\"c \"\"d\"\"\"\n", &["line 2", "--quotes none"]),
        ("t.csv.gz", b"\x1f\x8b\x08\x00", &["gunzip"]),
        ("t.csv", b"\x1f\x8b\x08\x00", &["gunzip"]),
        ("t.json", b"{\"rows\": [{\"text\": 1}]}", &["jq"]),
        ("t.jsonl", b"{\n\"rows\": []\n}", &["jq"]),
        ("t.json", b"{\"text\": 1}\n{\"text\": 2}", &["--format jsonl"]),
        ("t.jsonl", b"[\n{\"text\": 1}\n]", &["--format json"]),
        ("t.jsonl", b"[{\"text\": 1}]", &["--format json"]),
        ("t.jsonl", b"{\"text\": Null}", &["line 1 is not JSON"]),
        ("t.dat", b"text\na\n", &["--format"]),
    ] {
        site.write(file, content);
        site.run(SHOUT, &format!("--each {file} -o out.csv"), Value::Null).expect(2, words);
    }
    site.write("t.csv", "a,b;c\n1,2;3\n");
    site.run("steps: {x: {value: '{{ input }}'}}", "--each t.csv", Value::Null).expect(2, &["--delimiter"]);
    site.write("t.csv", "n\n1\nmany\n");
    site.run("input: {n: {type: integer}}\nsteps: {x: {value: 1}}", "--each t.csv", Value::Null)
        .expect(2, &["line 3", "`n`"]);
    site.run(SHOUT, "--each t.csv -o ./t.csv", Value::Null).expect(2, &["would be replaced"]);
    assert!(site.cli("runs --json").value(0) == json!([]) && !site.path("out.csv").exists());
}

#[test]
fn output_columns_come_from_the_workflow_and_generated_text_stays_text() {
    let mut site = Site::local();
    site.write("t.csv", "text,n\n=own,0\n1+1,\n@x,2\n");
    let workflow = r#"
        input: {text: {}, n: {type: integer, default: 5}, sign: {}}
        steps:
          ratio: {value: "{{ -10 // input.n }}"}
          formula: {value: "{{ input.sign }}{{ input.text }}"}
          nested: {when: "{{ input.n == 2 }}", value: {k: [1]}}
    "#;
    site.run(workflow, "--each t.csv --set sign== -o out.tsv --id r", Value::Null).expect(4, &["[0].ratio: template"]);
    let lines = Vec::from_iter(site.read("out.tsv").lines().map(str::to_owned));
    assert_eq!(lines[0], "text\tn\tratio\tformula\tnested\t_error");
    assert!(lines[1].starts_with("=own\t0\t\t\t\t[0].ratio: template"), "{}", lines[1]);
    assert_eq!(lines[2..], ["1+1\t\t-2\t'=1+1\t\t", "@x\t2\t-5\t'=@x\t\"{\"\"k\"\":[1]}\"\t"]);
    site.cli("result r --failed -o failed.csv").expect(4, &[]);
    assert_eq!(site.read("failed.csv"), "text,n\n=own,0\n");
    site.cli("result r -o t.csv").expect(2, &["would be replaced"]);
}

#[test]
fn a_workbook_keeps_its_numbers_and_dates_and_gains_no_formula() {
    let mut site = Site::local();
    let mut book = Workbook::new();
    book.add_worksheet().write_column(0, 0, ["Notes", "Read me"]).unwrap();
    let sheet = book.add_worksheet().write(0, 0, "Tickets").unwrap().write_row(1, 0, ["id", "text", "day"]).unwrap();
    let day = ExcelDateTime::from_ymd(2027, 1, 4).unwrap();
    sheet
        .write(2, 0, 8)
        .unwrap()
        .write(2, 1, "=a")
        .unwrap()
        .write_with_format(2, 2, day, &Format::new().set_num_format("d/m/yy"))
        .unwrap();
    sheet.write(4, 0, 1.5).unwrap().write(4, 1, "007").unwrap();
    book.save(site.path("t.xlsx")).unwrap();
    site.run(SHOUT, "--each t.xlsx -o out.xlsx", Value::Null).expect(0, &[]);
    let mut written: Xlsx<_> = calamine::open_workbook(site.path("out.xlsx")).unwrap();
    let (text, range) = (|text: &str| Data::String(text.into()), written.worksheet_range_at(0).unwrap().unwrap());
    let date = Data::DateTime(calamine::ExcelDateTime::new(46391.0, calamine::ExcelDateTimeType::DateTime, false));
    assert_eq!(
        Vec::from_iter(range.rows().skip(1)),
        [
            [Data::Float(8.0), text("=a"), date, text("=A"), Data::Empty],
            [Data::Float(1.5), text("007"), Data::Empty, text("007"), Data::Empty]
        ]
    );
    site.run("steps: {a: {value: 1}}", "--each t.xlsx", Value::Null).expect(2, &["--sheet"]);
}

#[test]
fn standard_input_limits_and_samples_choose_rows() {
    let mut site = Site::local();
    let workflow = "steps: {a: {value: '{{ input.line | int }}'}}\noutput: '{{ a }}'";
    let mut numbers = |options: &str| {
        let mut run = site.begin(workflow, &format!("--each - --format lines {options}"), Value::Null);
        run.child
            .stdin
            .take()
            .unwrap()
            .write_all(String::from_iter((0..1000).map(|n| format!("{n}\n"))).as_bytes())
            .unwrap();
        Vec::from_iter(run.finish().rows(0).iter().map(|row| row["result"].as_u64().unwrap()))
    };
    assert_eq!(numbers("--limit 3"), [0, 1, 2]);
    let (few, more) = (numbers("--sample 5"), numbers("--sample 50"));
    assert!(
        few.len() == 5
            && more.len() == 50
            && more.is_sorted()
            && more[49] > 500
            && few.iter().all(|n| more.contains(n))
    );
}

#[test]
fn a_table_can_be_the_whole_input() {
    let mut site = Site::local();
    site.write("t.csv", "a,b\n1,2\n3,4\n");
    assert_eq!(
        site.run("steps: {x: {value: '{{ input[1].b }}'}}", "--input t.csv", Value::Null).value(0),
        json!({"x": "4"})
    );
}

const COPY: &str = "steps: {a: {value: '{{ input.text }}'}}";

#[test]
fn ordinary_exports_are_read_cell_for_cell() {
    let mut site = Site::local();
    let late_quote = format!("text\n{}\"Great\" is too strong\n", "filler\n".repeat(50_000));
    assert_eq!(site.each(COPY, "t.tsv --sample 1", &late_quote).column(0), ["filler"]);
    for (file, content, texts) in [
        ("t.csv", "id,text\n1, a \n2,\" b\"\n", json!([" a ", " b"])),
        ("t.csv", "id, text\n1, \" a\"\n", json!([" a"])),
        ("t.csv", "```csv\ntext,id\na,1\n```\n", json!(["a"])),
        ("t.csv", "id,text,note\n1,a\n2,b,seen\n", json!(["a", "b"])),
        (
            "t.csv --quotes backslash",
            r#"text
"say \"hi\", C:\new\\""#,
            json!([r#"say "hi", C:\new\"#]),
        ),
        ("t.tsv", "id\ttext\n1\t\"Great\" is too strong\n2\t\"b\"\n", json!(["\"Great\" is too strong", "\"b\""])),
        ("t.tsv", "id\ttext\n1\t\"open\n2\tb\n", json!(["\"open", "b"])),
        ("t.tsv", "text\tsize\tnote\n\"Big\t12\"\tx\n", json!(["\"Big"])),
        ("t.tsv", "id\ttext\n1\t\"a \"\"b\"\"\nc\"\n", json!(["a \"b\"\nc"])),
        ("t.tsv --quotes none", "id\ttext\n1\t\"Best\n2\t12\"\n", json!(["\"Best", "12\""])),
        ("t.jsonl", r#"{"text": ["NaN \" NaN", NaN, "cut \ud83d"]}"#, json!([["NaN \" NaN", null, "cut \u{fffd}"]])),
        ("t.json", r#"[{"text": NaN}, {"text": "\ude00"}]"#, json!([null, "\u{fffd}"])),
    ] {
        assert_eq!(json!(site.each(COPY, file, content).column(0)), texts, "{content}");
    }
}

#[test]
fn repeated_columns_and_an_earlier_runs_errors_are_kept() {
    let mut site = Site::local();
    let rows = site.each(COPY, "t.csv", "text,S,S,S_2,_error\nx,1,2,3,it broke\n").rows(0);
    let kept = json!({"text": "x", "S": "1", "S_3": "2", "S_2": "3", "_error_1": "it broke", "a": "x", "_error": null});
    assert_eq!(rows, [kept]);
    site.each(COPY, "t.csv -o out.csv", "text,_error\nx,it broke\n").expect(0, &[]);
    assert_eq!(site.read("out.csv"), "text,_error_1,a,_error\nx,it broke,x,\n");
    let both = "steps: {a: {value: '{{ input.S_1 }} {{ input.S_2 }}'}}";
    assert_eq!(site.each(both, "t.csv", "S,S\n1,2\n").column(0), ["1 2"]);
}

#[test]
fn declared_numbers_are_read_as_people_save_them() {
    let mut site = Site::local();
    let reading =
        |kind| format!("input: {{n: {{type: {kind}, default: 9}}}}\nsteps: {{a: {{value: '/{{{{ input.n }}}}'}}}}");
    let late_evidence = format!("id;n\na;1,234\n{}b;2,5\n", "a;1\n".repeat(100_000));
    for (kind, file, content, texts) in [
        ("integer", "t.csv", "id,n\na,1.0\nb,\nc,NULL\nd,89441000300000000017.0\n", "/1 /9 /9 /89441000300000000017"),
        ("integer", "t.jsonl", "{\"n\": 1.0}\n{\"n\": null}\n{\"n\": NaN}", "/1 /9 /9"),
        ("number", "t.csv", "id,n\na,1.0\nb,1.234\n", "/1.0 /1.234"),
        ("number", "t.csv", "id;n\na;1,234\nb;12,5\nc;1.234\n", "/1.234 /12.5 /1234"),
        ("number", "t.csv", "id;n\na;1,234\nb;12.5\nc;1.234\n", "/1234 /12.5 /1.234"),
        ("number", "t.csv --limit 1", &late_evidence, "/1.234"),
        ("number", "t.csv --decimal comma", "id,n\na,\"1,234\"\n", "/1.234"),
    ] {
        assert_eq!(site.each(&reading(kind), file, content).column(0), Vec::from_iter(texts.split(' ')), "{file}");
    }
    for content in ["id;n\na;1,234\nb;7\n", "id;n\na;1.234\n", "id;n\na;1,5\nb;2.5\nc;1,234\n", "id,n\na,\"1,5\"\n"] {
        site.each(&reading("number"), "t.csv", content).expect(2, &["1 bad row", "--decimal"]);
    }
    site.each(&reading("integer"), "t.csv", "id,n\na,1.5\n").expect(2, &["line 2"]);
    let mut book = Workbook::new();
    book.add_worksheet().write_column(0, 0, ["n", "1,234"]).unwrap().write(2, 0, 1.234).unwrap();
    let sheet = book.save_to_buffer().unwrap();
    assert_eq!(site.each(&reading("number"), "t.xlsx --decimal comma", sheet).column(0), ["/1.234"; 2]);
}

#[test]
fn bad_rows_are_counted_and_may_fail_alone() {
    let mut site = Site::local();
    let workflow = "input: {n: {type: integer}}\nsteps: {a: {value: '{{ input.n }}'}}";
    let content = [&b"id,n\na,1\nb,2,3\nc\nd,\"4\"x\ne\xe9,5\n"[..], &b"f,many\n".repeat(3), b"g,7\n"].concat();
    site.each(workflow, "t.csv", &content)
        .expect(2, &["7 bad rows of 9", "line 3", "line 7", "2 more", "--bad-rows fail"]);
    let rows = site.each(workflow, "t.csv --bad-rows fail", &content).rows(4);
    assert_eq!((&rows[0]["a"], &rows[8]["a"], &rows[1]["n"]), (&json!(1), &json!(7), &json!("2,3")));
    assert!(
        rows[1..8].iter().all(|row| row["a"].is_null() && row["_error"].as_str().unwrap().contains("invalid_input"))
    );
    let rows = site.each(workflow, "t.jsonl --bad-rows fail", "{\"n\": 1}\n{\"n\": \n").rows(4);
    assert_eq!((&rows[0]["a"], &rows[1]["input"]), (&json!(1), &json!("{\"n\": ")));
    site.each("steps: {a: {value: '{{ input }}'}}", "t.csv", "id,n\na\n").expect(2, &["the workflow reads `n`"]);
}

#[test]
fn the_closing_line_says_what_was_skipped_or_changed_and_a_byte_order_mark_stays() {
    let mut site = Site::local();
    let outcome = site.each(COPY, "t.csv -o out.csv", "\u{feff}text,note\n=a\n\n,\n\"b\nc\",x\n\n");
    outcome.expect(0, &["3 blank rows skipped", "1 short row", "1 cell marked with '"]);
    assert!(site.read("out.csv").starts_with("\u{feff}text,note,a,_error\n=a,,'=a,\n"));
    assert!(site.each(COPY, "t.csv -o out.csv", "text\r\na\r\n").expect(0, &["(1/1 rows)"]).out.is_empty());
    assert!(site.read("out.csv").starts_with("text"));
    site.each(COPY, "t.csv", "text,n\n,(kg)\na,1\nTotal,1\n").expect(0, &["2 looks like units", "4 looks like totals"]);
}

#[test]
fn a_cell_that_no_sheet_can_hold_is_refused_before_any_call() {
    let mut site = Site::local();
    let (workflow, table) =
        ("steps: {a: {http: {service: witness}}}", |length| format!("text\na\n{}\n", "é".repeat(length)));
    site.each(workflow, "t.csv -o out.xlsx", table(32_768)).expect(2, &["`text` on line 3", ".csv"]);
    assert_eq!(site.witness.count(), 0);
    site.each(workflow, "t.csv -o out.xlsx", table(32_767)).expect(0, &[]);
}

#[test]
fn a_quote_is_read_by_what_the_rest_of_the_file_shows() {
    let mut site = Site::local();
    for (file, table, texts) in [
        ("t.csv", "id, text\n1, \"a,b,c,d\"\n", ["a,b,c,d"].as_slice()),
        ("t.csv", "id,text,note\n1, \"Smith, John\"\n", &["Smith, John"]),
        ("t.csv", "id,text\n1,\" \"\"hi\"\"\"\n2, b\n", &[" \"hi\"", " b"]),
        ("t.csv --spaces keep", "id,text\n1, \"hi\"\n", &[" \"hi\""]),
        ("t.tsv", "id\ttext\n1\t5\" disk\n2\t\"Hello\"\n", &["5\" disk", "\"Hello\""]),
    ] {
        let rows = site.each(SHOUT, file, table).rows(0);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row["text"].as_str().unwrap())), texts, "{table}");
    }
}
