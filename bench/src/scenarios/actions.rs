use std::process::Command;

use serde_json::json;

use crate::provider::Meter;
use crate::rig::{Process, Rig, fan_out, median_of, medians_of, output_of, peer, report, texts, timed};

const LLM: &str = "llm: {prompt: '{{ item }}', max_tokens: 200}";

pub struct Celery<'r>(&'r Rig, [Process; 2]);

impl<'r> Celery<'r> {
    fn python(rig: &Rig, line: &str) -> Command {
        let mut command = Command::new(peer(".venv/bin/python"));
        command.args(line.split(' ')).current_dir(peer("")).env("HTTP_ADDRESS", rig.provider.address.to_string());
        command.env("AMQP_URL", rig.broker.url()).env("REDIS_URL", rig.redis.url());
        command
    }

    /// Against instant servers a pool only adds overhead, so each of the two workers runs its tasks itself.
    pub fn start(rig: &'r Rig) -> Self {
        let worker = |name| {
            format!("-m celery -A chord worker -P solo -n {name} --without-gossip --without-mingle --without-heartbeat")
        };
        let celery = Self(rig, ["a", "b"].map(|name| Process::quiet(&mut Self::python(rig, &worker(name)))));
        output_of(&mut Self::python(rig, "chord.py no-op 200"));
        celery
    }

    pub fn rate(&self, kind: &str) -> f64 {
        let Self(rig, _workers) = self;
        let seconds = || output_of(&mut Self::python(rig, &format!("chord.py {kind} 2000"))).trim().parse().unwrap();
        2000.0 / median_of(3, seconds)
    }
}

const ECHO: &str = "exec: {command: [/bin/echo, '{{ item }}']}";

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

fn words() -> Vec<String> {
    (0..3000).map(|index| format!("w{index}")).collect()
}

/// The seconds that `xargs -P` takes, and those that Fanfold takes as it is now configured.
fn beside_xargs(rig: &Rig) -> [f64; 2] {
    let words = words();
    rig.write("words.txt", words.join("\n"));
    let xargs = || {
        let mut command = Command::new("xargs");
        command.args(["-P", &cores().to_string(), "-n", "1", "-a"]).arg(rig.path("words.txt")).arg("/bin/echo");
        let (seconds, printed) = timed(|| output_of(&mut command));
        assert_eq!(printed.lines().count(), words.len());
        seconds
    };
    medians_of(3, [&xargs, &|| rig.time_run(1, &fan_out(ECHO), &json!(words), &json!(words))])
}

pub fn exec(rig: &Rig) {
    let (parallel, printed) =
        timed(|| output_of(Command::new("parallel").args(["--keep-order", "/bin/echo", ":::"]).args(words())));
    assert!(printed.lines().eq(words()));
    report("GNU parallel: 3,000 commands, output kept in order", 3000.0 / parallel, "commands/s");
    rig.local(cores(), "");
    let [xargs, own] = beside_xargs(rig);
    report("xargs -P: the same, with output in any order", 3000.0 / xargs, "commands/s");
    let ratios = format!("commands/s, {:.1} × parallel, {:.2} × xargs", parallel / own, xargs / own);
    report("Fanfold, local mode, as many at once", 3000.0 / own, &ratios);
}

pub fn exec_on_a_fleet(rig: &Rig) {
    let _processes = (rig.fleet(cores(), 0, ""), rig.daemon("worker --allow-exec"));
    let [xargs, own] = beside_xargs(rig);
    report("3,000 commands on one worker", 3000.0 / own, &format!("commands/s, {:.2} × xargs", xargs / own));
}

pub fn calls(rig: &Rig) {
    let kinds = [
        ("http", "http: {service: echo, path: echo, json: '{{ item }}'}"),
        ("llm", LLM),
        ("call", "call: {handler: echo, with: '{{ item }}'}"),
    ];
    let celery = Celery::start(rig);
    let theirs = kinds.map(|(kind, _)| celery.rate(kind));
    drop(celery);
    let _fleet = rig.fleet(32, 2, "");
    for ((kind, action), celery) in kinds.into_iter().zip(theirs) {
        let own = rig.rate(3, action, 10_000);
        report(
            &format!("`{kind}` against an instant server, cap 32"),
            own,
            &format!("calls/s, {:.1} × Celery's {celery:.0}", own / celery),
        );
    }
}

pub fn provider_limits(rig: &Rig) {
    for (binding, limits) in [(0, [6000.0, 6e6]), (1, [60_000.0, 600_000.0])] {
        let _fleet = rig.fleet(256, 3, &format!("rpm = {}\ntpm = {}", limits[0], limits[1]));
        *rig.provider.meter.lock().unwrap() = Some(Meter::new(limits));
        rig.write("w.yaml", fan_out(LLM));
        rig.write("input.json", json!(texts(600)).to_string());
        let runs = [0, 1].map(|_| Process::quiet(&mut rig.fanfold("run w.yaml --input input.json")));
        runs.into_iter().for_each(|run| _ = run.finish());
        let Meter { accepted, refused, .. } = rig.provider.meter.lock().unwrap().take().unwrap();
        let minutes = (accepted[accepted.len() - 1].0 - accepted[0].0).as_secs_f64() / 60.0;
        let used: f64 = accepted[1..].iter().map(|(_, used)| used[binding]).sum();
        let what = format!("Share of a provider's {} in use, 3 workers and 2 runs", ["rpm", "tpm"][binding]);
        report(
            &what,
            100.0 * used / minutes / limits[binding],
            &format!("%, with {refused} of {} calls refused", accepted.len() + refused),
        );
    }
}

pub fn tables(rig: &Rig) {
    const ROWS: usize = 100_000;
    rig.local(32, "");
    rig.write_rows(ROWS);
    rig.write("copy.yaml", "steps: {a: {value: 1}}\noutput: {}");
    output_of(&mut rig.fanfold("run rows.yaml --each rows.csv --id stored -j 1024 -o out.csv"));
    rig.check_rows(ROWS);
    rig.write("rows.tsv", std::fs::read(rig.path("rows.csv")).unwrap());
    let rows = Vec::from_iter(texts(ROWS).into_iter().map(|text| json!({ "text": text })));
    rig.write("rows.jsonl", Vec::from_iter(rows.iter().map(ToString::to_string)).join("\n"));
    rig.write("rows.json", json!(rows).to_string());
    let mut book = rust_xlsxwriter::Workbook::new();
    book.add_worksheet().write_column(0, 0, ["text".to_owned()].into_iter().chain(texts(ROWS))).unwrap();
    book.save(rig.path("rows.xlsx")).unwrap();
    for format in ["csv", "tsv", "jsonl", "json", "xlsx"] {
        let rate = |line: String| ROWS as f64 / median_of(3, || timed(|| output_of(&mut rig.fanfold(&line))).0);
        let (read, written) = (
            rate(format!("run copy.yaml --each rows.{format} --sample 1")),
            rate(format!("result stored -o out.{format}")),
        );
        report(
            &format!("{format}: 100,000 rows read and checked"),
            read,
            &format!("rows/s; written, {written:.0} rows/s"),
        );
    }
}
