//! One test's folder, configuration, servers and processes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::servers::{Server, free_port, until};
use crate::witness::Witness;

pub const SECRET: &str = "sk-test/5z1q+9e77";

/// Calls the witness once for each of `input.ids`, and gives the ids back.
pub const CALLS: &str = r#"
steps:
  calls:
    for_each: "{{ input.ids }}"
    max_items: 1000000
    http: {service: witness, query: {id: "{{ item }}", ms: "{{ input.ms }}"}}
output: "{{ calls }}"
"#;

/// Tests that leave the broker alone share one, since it takes seconds to start.
pub static BROKER: LazyLock<Server> = LazyLock::new(|| Server::rabbitmq(""));

pub fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("i{number}")).collect()
}

/// An input for [`CALLS`].
pub fn calls(count: usize, ms: u64) -> Value {
    json!({ "ids": names(count), "ms": ms })
}

pub fn ask<T: redis::FromRedisValue>(redis: &Server, words: &[&str]) -> T {
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
}

/// Settings must be changed before the first command.
pub struct Site {
    pub orchestrators: Vec<Process>,
    pub workers: Vec<Process>,
    /// Zero leaves it unset.
    pub cap: usize,
    pub lease: &'static str,
    /// Lines at the top of the configuration, and lines at the end of `[services.witness]`.
    pub settings: (String, String),
    /// Variables for the processes started from now on.
    pub env: Vec<(&'static str, String)>,
    pub witness: Witness,
    pub redis: Option<Server>,
    pub namespace: String,
    pub folder: tempfile::TempDir,
    started: usize,
}

impl Site {
    pub fn local() -> Self {
        Self {
            orchestrators: Vec::new(),
            workers: Vec::new(),
            cap: 32,
            lease: "15s",
            settings: Default::default(),
            env: vec![("TEST_SECRET", SECRET.into()), ("NO_PROXY", "127.0.0.1".into())],
            witness: Witness::start(),
            redis: None,
            namespace: format!("t{}", fastrand::u64(..)),
            folder: tempfile::tempdir().unwrap(),
            started: 0,
        }
    }

    pub fn fleet() -> Self {
        // Under `everysec` a busy disk postpones writes, so a killed Redis would forget an unknown amount.
        Self::on(Server::redis(&["--appendfsync", "no"]), &BROKER)
    }

    pub fn on(redis: Server, broker: &Server) -> Self {
        let mut site = Self::local();
        site.env.extend([("FANFOLD_REDIS_URL", redis.url()), ("FANFOLD_AMQP_URL", broker.url())]);
        site.redis = Some(redis);
        site
    }

    pub fn redis<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        ask(self.redis.as_ref().unwrap(), words)
    }

    /// The name of one of the namespace's keys.
    pub fn key(&self, name: &str) -> String {
        format!("fanfold:{{{}}}:{name}", self.namespace)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Starts the binary. `line` is split at spaces.
    pub fn spawn(&mut self, line: &str) -> Process {
        self.spawn_with(Command::new(env!("CARGO_BIN_EXE_fanfold")).args(line.split_whitespace()))
    }

    pub fn spawn_with(&mut self, command: &mut Command) -> Process {
        if self.started == 0 {
            let Self { namespace, cap, lease, settings: (top, service), witness, .. } = &*self;
            let cap = if *cap > 0 { format!("concurrency = {cap}") } else { String::new() };
            let head = format!("namespace = '{namespace}'\n{cap}\nlease = '{lease}'\n{top}");
            self.write("fanfold.toml", format!("{head}\n[services.witness]\nbase_url = '{}'\n{service}", witness.url));
        }
        self.started += 1;
        let [out, err, events] = ["out", "err", "events"].map(|kind| self.path(&format!("{}.{kind}", self.started)));
        let own = std::env::vars().filter(|(name, _)| name.starts_with("FANFOLD_") || name.starts_with("OPENAI_"));
        own.for_each(|(name, _)| _ = command.env_remove(name));
        command.current_dir(&self.folder).envs(self.env.clone()).stdin(Stdio::piped());
        let child = command.stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap()).spawn().unwrap();
        Process { child, out, err, events, port: 0 }
    }

    pub fn cli(&mut self, line: &str) -> Outcome {
        self.spawn(line).finish()
    }

    pub fn status(&mut self, id: &str) -> Value {
        self.cli(&format!("status {id} --json")).value(0)
    }

    pub fn wait_for_status(&mut self, id: &str, words: &str) {
        until(&format!("the status says `{words}`"), || {
            self.cli(&format!("status {id}")).out.contains(words).then_some(())
        });
    }

    pub fn daemon(&mut self, line: &str) -> Process {
        let port = free_port();
        let mut process = self.spawn(&format!("{line} --listen 127.0.0.1:{port}"));
        process.port = port;
        process.wait_for_ready(true);
        process
    }

    pub fn orchestrator(&mut self) {
        let process = self.daemon("orchestrator");
        self.orchestrators.push(process);
    }

    pub fn worker(&mut self, options: &str) {
        let process = self.daemon(&format!("worker {options}"));
        self.workers.push(process);
    }

    /// Starts something with one more variable.
    pub fn with_env<T>(&mut self, name: &'static str, value: String, start: impl FnOnce(&mut Self) -> T) -> T {
        self.env.push((name, value));
        let started = start(self);
        self.env.pop();
        started
    }

    /// A fleet with no processes yet gets an orchestrator and two workers.
    pub fn staff(&mut self) {
        if self.redis.is_some() && self.orchestrators.is_empty() && self.workers.is_empty() {
            self.orchestrator();
            (0..2).for_each(|_| self.worker("--allow-exec"));
        }
    }

    /// Starts `fanfold run`. A null input is none.
    pub fn begin(&mut self, workflow: &str, options: &str, input: Value) -> Process {
        self.staff();
        let next = self.started + 1;
        self.write(&format!("{next}.yaml"), workflow);
        self.write(&format!("{next}.json"), input.to_string());
        let input = if input.is_null() { String::new() } else { format!("--input {next}.json") };
        self.spawn(&format!("run {next}.yaml --json --events {next}.events {input} {options}"))
    }

    pub fn run(&mut self, workflow: &str, options: &str, input: Value) -> Outcome {
        self.begin(workflow, options, input).finish()
    }

    /// Runs a workflow on a table with one column, `line`.
    pub fn batch(&mut self, workflow: &str, lines: &[impl AsRef<str>], options: &str) -> Outcome {
        let file = format!("{}.txt", self.started);
        self.write(&file, Vec::from_iter(lines.iter().map(AsRef::as_ref)).join("\n"));
        self.run(workflow, &format!("--each {file} {options}"), Value::Null)
    }

    /// Runs a workflow on a file, whose name may be followed by options.
    pub fn each(&mut self, workflow: &str, file: &str, content: impl AsRef<[u8]>) -> Outcome {
        self.write(file.split(' ').next().unwrap(), content);
        self.run(workflow, &format!("--each {file}"), Value::Null)
    }

    /// The result of a workflow that takes no input and succeeds.
    pub fn eval(&mut self, workflow: &str) -> Value {
        self.run(workflow, "", Value::Null).value(0)
    }
}

pub struct Process {
    pub child: Child,
    pub port: u16,
    out: PathBuf,
    err: PathBuf,
    events: PathBuf,
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn peak_megabytes(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() / 1000
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn printed(&self) -> String {
        fs::read_to_string(&self.out).unwrap()
    }

    pub fn logged(&self) -> String {
        fs::read_to_string(&self.err).unwrap()
    }

    /// The status and body of a request to its listener. `head` is a method and a path, and any header lines.
    pub fn request(&self, head: &str, body: &str) -> Option<(u16, String)> {
        let (mut socket, mut response) = (TcpStream::connect(("127.0.0.1", self.port)).ok()?, String::new());
        let (line, headers) = head
            .split_once('\n')
            .map_or((head, String::new()), |(line, rest)| (line, rest.replace('\n', "\r\n") + "\r\n"));
        let host = if headers.contains("Host:") { String::new() } else { format!("Host: 127.0.0.1:{}\r\n", self.port) };
        socket
            .write_all(
                format!("{line} HTTP/1.0\r\n{host}{headers}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
            )
            .ok()?;
        socket.read_to_string(&mut response).ok()?;
        Some((response.get(9..12)?.parse().ok()?, response.split_once("\r\n\r\n")?.1.into()))
    }

    /// The sum of the series whose names and labels start with `series`.
    pub fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.request("GET /metrics", "").unwrap();
        let values =
            text.lines().filter_map(|line| line.strip_prefix("fanfold_")?.strip_prefix(series)?.rsplit_once(' '));
        values.filter(|(rest, _)| !rest.starts_with('_')).map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }

    pub fn wait_for_ready(&mut self, is_ready: bool) {
        until(&format!("/readyz says {is_ready}"), || {
            assert!(!self.has_exited(), "{}", self.logged());
            self.request("GET /readyz", "").filter(|(status, _)| (*status == 200) == is_ready)
        });
    }

    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let status = until("the process exits", || self.child.try_wait().unwrap());
        let events = json_lines(&fs::read_to_string(&self.events).unwrap_or_default());
        Outcome { code: status.code(), out: self.printed(), err: self.logged(), events }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_gone = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.err.display(), fs::read_to_string(&self.err).unwrap_or_default());
        }
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
    pub events: Vec<Value>,
}

impl Outcome {
    /// Checks the exit status, and that standard error has each of `words`.
    #[track_caller]
    pub fn expect(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.err);
        for word in words {
            assert!(self.err.contains(word), "`{word}` is not in:\n{}", self.err);
        }
        self
    }

    #[track_caller]
    pub fn value(&self, code: i32) -> Value {
        assert_eq!(self.code, Some(code), "{}", self.err);
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    pub fn rows(&self, code: i32) -> Vec<Value> {
        assert_eq!(self.code, Some(code), "{}", self.err);
        json_lines(&self.out)
    }

    /// The field `a` of each row.
    #[track_caller]
    pub fn column(&self, code: i32) -> Vec<Value> {
        self.rows(code).into_iter().map(|mut row| row["a"].take()).collect()
    }

    pub fn paths(&self, event: &str) -> Vec<&str> {
        self.events.iter().filter(|line| line["event"] == event).map(|line| line["path"].as_str().unwrap()).collect()
    }
}
