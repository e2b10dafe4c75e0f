//! A table through a model, on default settings, beside Curator and Daft.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use crate::provider::{self, Meter, Provider};
use crate::rig::{Rig, medians_of, output_of, peer, report, texts, timed};
use crate::servers::repository;

pub const ISOLATED: &str = "enrich-isolated";
const PEER_TIMEOUT_SECONDS: &str = "120";
const UNLIMITED: f64 = 1e10;

/// The peers may try to reach their makers, so all of it runs in a network namespace that has only loopback.
pub fn beside_peers(_: &Rig) {
    let script = format!("ip link set lo up && exec \"$0\" {ISOLATED}");
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-c", &script]).arg(std::env::current_exe().unwrap());
    assert!(command.status().unwrap().success());
}

pub fn isolated() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let provider = provider::start(&runtime);
    for (what, rows, rpm, latency_ms, states_limits) in [
        ("1.5 s a call and 10,000 a minute, in headers", 3000, 10_000.0, 1500, true),
        ("The same with no headers", 3000, 10_000.0, 1500, false),
        ("An instant provider", 1000, UNLIMITED, 0, true),
        ("An instant provider", 10_000, UNLIMITED, 0, true),
    ] {
        println!("  {what}: {rows} rows");
        let latency = Duration::from_millis(latency_ms);
        let job = Job { provider: provider.clone(), rows, rpm, latency, states_limits };
        let own = job.measure("Fanfold", None, Job::fanfold).unwrap();
        // Without headers Curator keeps to 200 requests a minute, and Daft never reads them.
        if states_limits {
            job.measure("Curator", Some(own), Job::curator);
            job.measure("Daft", Some(own), |job, folder| job.peer("daft", folder, &mut Command::new("timeout")));
        }
    }
}

struct Job {
    provider: Arc<Provider>,
    rows: usize,
    rpm: f64,
    latency: Duration,
    states_limits: bool,
}

impl Job {
    fn measure(&self, name: &str, own: Option<f64>, run: impl Fn(&Self, &Path) -> Option<f64>) -> Option<f64> {
        let mut meter = Meter::new([self.rpm, UNLIMITED]);
        meter.latency = self.latency;
        meter.states_limits = self.states_limits;
        *self.provider.meter.lock().unwrap() = Some(meter);
        let seconds = run(self, tempfile::tempdir().unwrap().path());
        let Meter { accepted, refused, .. } = self.provider.meter.lock().unwrap().take().unwrap();
        let ratio = own.zip(seconds).map(|(own, seconds)| format!(", {:.1} × Fanfold's", seconds / own));
        match seconds {
            Some(seconds) => report(name, seconds, &format!("s{}, {refused} refused", ratio.unwrap_or_default())),
            None => {
                println!("  {name} failed or ran out of time, after {} answers and {refused} refusals", accepted.len())
            }
        }
        seconds
    }

    fn url(&self) -> String {
        format!("http://{}/v1", self.provider.address)
    }

    fn fanfold(&self, folder: &Path) -> Option<f64> {
        let texts = texts(self.rows);
        std::fs::write(folder.join("rows.csv"), format!("text\n{}\n", texts.join("\n"))).unwrap();
        std::fs::write(folder.join("w.yaml"), "steps: {answer: {llm: {prompt: '{{ input.text }}'}}}").unwrap();
        let mut command = Command::new(repository().join("target/release/fanfold"));
        command.args("run w.yaml --each rows.csv -o out.csv".split(' ')).current_dir(folder);
        command.env_clear().env("OPENAI_BASE_URL", self.url()).env("OPENAI_MODEL", "gpt-4o-mini");
        let (seconds, _) = timed(|| output_of(&mut command));
        let written = std::fs::read_to_string(folder.join("out.csv")).unwrap();
        assert!(written.lines().skip(1).eq(texts.iter().map(|text| format!("{text},{text},"))), "wrong rows");
        Some(seconds)
    }

    fn curator(&self, folder: &Path) -> Option<f64> {
        let script = "import importlib.util as u; print(u.find_spec('litellm').submodule_search_locations[0])";
        let litellm = output_of(Command::new(peer(".curator/.venv/bin/python")).args(["-c", script]));
        let tokenizers = Path::new(litellm.trim()).join("litellm_core_utils/tokenizers");
        let mut command = Command::new("timeout");
        command.env("TIKTOKEN_CACHE_DIR", tokenizers).env("CURATOR_CACHE_DIR", folder);
        command.envs([
            ("TELEMETRY_ENABLED", "false"),
            ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
            ("HF_HUB_OFFLINE", "1"),
        ]);
        self.peer("curator", folder, &mut command)
    }

    /// `timeout` is that command, with any variables that the peer needs.
    fn peer(&self, name: &str, folder: &Path, timeout: &mut Command) -> Option<f64> {
        timeout.args(["--signal=KILL", PEER_TIMEOUT_SECONDS]).arg(peer(&format!(".{name}/.venv/bin/python")));
        timeout.arg(peer(&format!("with_{name}.py"))).args([self.url(), self.rows.to_string()]).current_dir(folder);
        timeout.envs([("DO_NOT_TRACK", "1"), ("OPENAI_API_KEY", "unused"), ("NO_PROXY", "127.0.0.1")]);
        let output = timeout.output().unwrap();
        String::from_utf8_lossy(&output.stdout).lines().last()?.parse().ok().filter(|_| output.status.success())
    }
}

/// What looking up costs a batch whose rows are all new, and how fast one that is all reused goes.
pub fn cache(rig: &Rig) {
    const ROWS: usize = 100_000;
    let cached = "steps: {same: {cache: true, sleep: {for: 0s, then: '{{ input.text }}'}}}";
    let write_rows = |name: &str, count| {
        rig.write(
            "rows.csv",
            format!("text\n{}", String::from_iter((0..count).map(|row| format!("{name} {row:0190}\n")))),
        )
    };
    let run = |options: &str| {
        timed(|| output_of(&mut rig.fanfold(&format!("run cached.yaml --each rows.csv -o out.csv {options}")))).0
    };
    for mode in ["local mode", "a fleet"] {
        let _fleet = (mode == "a fleet").then(|| rig.fleet(1024, 2, "")).or_else(|| {
            rig.local(1024, "");
            None
        });
        rig.write("cached.yaml", cached);
        write_rows("kept", 1_000_000);
        run("--fresh");
        for number in 0..1000 {
            write_rows(&format!("small {number}"), 1);
            run("--fresh");
        }
        write_rows("new", ROWS);
        let run_and_delete = |options: &str| {
            let seconds = run(&format!("--id timed {options}"));
            output_of(&mut rig.fanfold("delete timed"));
            seconds
        };
        let [fresh, looked_up] = medians_of(5, [&|| run_and_delete("--fresh"), &|| run_and_delete("")]);
        let what = format!("{mode}: 100,000 new rows, looked up among a million answers of 1,000 runs");
        report(&what, fresh / looked_up, "of the rate with --fresh");
        write_rows("kept", ROWS);
        report(&format!("{mode}: 100,000 rows that are all reused"), ROWS as f64 / run_and_delete(""), "rows/s");
    }
}
