//! The servers, the processes and the arithmetic that the scenarios share.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use fanfold::{Client, Config};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::provider::{self, Provider};
use crate::relay::delayed;
use crate::servers::{Server, free_port, repository, until};

pub const NO_OP: &str = "sleep: {for: 0s, then: '{{ item }}'}";
pub const ROW_NO_OP: &str = "steps: {same: {sleep: {for: 0s, then: '{{ input.text }}'}}}";

pub struct Rig {
    pub redis: Server,
    pub broker: Server,
    pub runtime: Runtime,
    pub provider: Arc<Provider>,
    folder: tempfile::TempDir,
    /// The ports at which everything that is timed reaches Redis and RabbitMQ.
    ports: Cell<[u16; 2]>,
}

/// A process that ends when it is dropped, with the port of its listener if it has one.
pub struct Process(pub Child, pub u16);

pub struct Fleet {
    pub orchestrator: Process,
    pub workers: Vec<Process>,
}

/// 200 bytes each.
pub fn texts(count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{index:0200}")).collect()
}

pub fn fan_out(action: &str) -> String {
    format!(
        "steps:\n  parts:\n    for_each: '{{{{ input }}}}'\n    max_items: 1000000\n    {action}\noutput: '{{{{ parts }}}}'"
    )
}

pub fn percentile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

pub fn median_of(rounds: usize, measure: impl FnMut() -> f64) -> f64 {
    percentile(std::iter::repeat_with(measure).take(rounds).collect(), 0.5)
}

/// Takes the measures in turn, so that a machine whose speed drifts is fair to all.
pub fn medians_of<const N: usize>(rounds: usize, measures: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let samples = Vec::from_iter((0..rounds).map(|_| measures.map(|measure| measure())));
    std::array::from_fn(|at| percentile(samples.iter().map(|round| round[at]).collect(), 0.5))
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let (began, done) = (Instant::now(), work());
    (began.elapsed().as_secs_f64(), done)
}

pub fn report(what: &str, figure: f64, unit: &str) {
    println!("  {what:<68} {figure:>10.*} {unit}", if figure < 10.0 { 2 } else { usize::from(figure < 100.0) });
}

pub fn peer(name: &str) -> PathBuf {
    repository().join("bench/peers").join(name)
}

/// The standard output of a command that must succeed.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

impl Rig {
    pub fn start() -> Self {
        let (runtime, folder) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let (redis, broker) = (Server::redis(&[]), Server::rabbitmq(""));
        let ports = Cell::new([redis.port, broker.port]);
        Self { redis, broker, provider: provider::start(&runtime), runtime, folder, ports }
    }

    pub fn with_delay(&self, scenario: impl FnOnce(&Self)) {
        let direct = self.ports.replace(self.ports.get().map(delayed));
        scenario(self);
        self.ports.set(direct);
    }

    pub fn redis_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.ports.get()[0])
    }

    pub fn amqp_url(&self) -> String {
        format!("amqp://127.0.0.1:{}", self.ports.get()[1])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn redis<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0])
            .arg(&words[1..])
            .query(&mut redis::Client::open(self.redis.url()).unwrap().get_connection().unwrap())
            .unwrap()
    }

    /// `BENCH_PROGRAM` names another build to time.
    pub fn fanfold(&self, line: &str) -> Command {
        let built = || repository().join("target/release/fanfold");
        let mut command = Command::new(std::env::var_os("BENCH_PROGRAM").map_or_else(built, PathBuf::from));
        command.args(line.split_whitespace()).current_dir(&self.folder).env("NO_PROXY", "127.0.0.1");
        command
    }

    /// Configures local mode. `more` goes under the provider.
    pub fn local(&self, cap: usize, more: &str) {
        self.configure(&format!("concurrency = {cap}"), more);
        let _may_not_exist = std::fs::remove_dir_all(self.path(".fanfold"));
    }

    fn configure(&self, top: &str, more: &str) {
        let (address, handler) = (self.provider.address, peer("echo.py"));
        let sections = format!(
            "[services.echo]\nbase_url = 'http://{address}'\n[handlers.echo]\ncommand = ['python3', {handler:?}]"
        );
        self.write(
            "fanfold.toml",
            format!("{top}\n{sections}\n[providers.default]\nbase_url = 'http://{address}/v1'\nmodel = 'm'\n{more}"),
        );
    }

    /// Starts a fleet on an empty Redis. Its workers have room for the whole cap between them, twice over.
    pub fn fleet(&self, cap: usize, workers: usize, more: &str) -> Fleet {
        self.redis::<()>(&["FLUSHALL"]);
        self.configure(
            &format!("concurrency = {cap}\nredis_url = '{}'\namqp_url = '{}'", self.redis_url(), self.amqp_url()),
            more,
        );
        let workers =
            (0..workers).map(|_| self.daemon(&format!("worker --slots {}", (2 * cap).div_ceil(workers)))).collect();
        Fleet { orchestrator: self.daemon("orchestrator"), workers }
    }

    pub fn daemon(&self, line: &str) -> Process {
        let port = free_port();
        let log = File::options().create(true).append(true).open(self.path("fleet.log")).unwrap();
        let process =
            Process(self.fanfold(&format!("{line} --listen 127.0.0.1:{port}")).stderr(log).spawn().unwrap(), port);
        until("it is ready", || process.get("/readyz").filter(|response| response.contains(" 200 ")));
        process
    }

    pub fn client(&self) -> Client {
        self.runtime.block_on(fanfold::fleet::client(&Config::load(Some(&self.path("fanfold.toml"))).unwrap())).unwrap()
    }

    /// The median seconds of `fanfold run`, from its start to its exit.
    pub fn time_run(&self, rounds: usize, workflow: &str, input: &Value, expected: &Value) -> f64 {
        self.write("w.yaml", workflow);
        self.write("input.json", input.to_string());
        median_of(rounds, || {
            let (seconds, printed) = timed(|| output_of(&mut self.fanfold("run w.yaml --input input.json --json")));
            assert!(serde_json::from_str::<Value>(&printed).unwrap() == *expected, "a wrong result");
            seconds
        })
    }

    /// Items a second, for an action that gives its item back.
    pub fn rate(&self, rounds: usize, action: &str, count: usize) -> f64 {
        let items = json!(texts(count));
        count as f64 / self.time_run(rounds, &fan_out(action), &items, &items)
    }

    /// Measures on a new fleet that has done a little work, as each of the peers has.
    pub fn on_fleet(&self, cap: usize, workers: usize, measure: impl FnOnce(&Fleet) -> f64) -> f64 {
        let fleet = self.fleet(cap, workers, "");
        self.rate(1, NO_OP, cap);
        measure(&fleet)
    }

    pub fn write_rows(&self, count: usize) {
        self.write("rows.yaml", ROW_NO_OP);
        self.write("rows.csv", format!("text\n{}\n", texts(count).join("\n")));
    }

    pub fn start_rows(&self, options: &str) -> Process {
        Process(
            self.fanfold(&format!("run rows.yaml --each rows.csv -o out.csv {options}"))
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            0,
        )
    }

    pub fn check_rows(&self, count: usize) {
        let written = std::fs::read_to_string(self.path("out.csv")).unwrap();
        assert!(
            written.lines().skip(1).eq((0..count).map(|index| format!("{index:0200},{index:0200},"))),
            "wrong rows"
        );
        std::fs::remove_file(self.path("out.csv")).unwrap();
    }
}

impl Process {
    pub fn quiet(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), 0)
    }

    pub fn get(&self, path: &str) -> Option<String> {
        let (mut socket, mut response) = (TcpStream::connect(("127.0.0.1", self.1)).ok()?, String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        socket.read_to_string(&mut response).ok().map(|_| response)
    }

    pub fn signal(&self, name: &str) {
        output_of(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.0.id())]));
    }

    /// A field of its status in `/proc`, such as `VmHWM`, the most that was ever resident.
    pub fn megabytes(&self, field: &str) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        Some(status.split(field).nth(1)?.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1.024 / 1000.0)
    }

    /// Waits for it to succeed, and returns the most memory that it was seen to have had.
    pub fn finish(mut self) -> f64 {
        let mut peak = 0.0;
        while self.0.try_wait().unwrap().is_none() {
            peak = self.megabytes("VmHWM").unwrap_or(peak);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert!(self.0.wait().unwrap().success());
        peak
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_gone = self.0.kill().and_then(|()| self.0.wait());
    }
}
