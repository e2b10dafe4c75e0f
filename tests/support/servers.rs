//! Throwaway RabbitMQ and Redis servers. Each ends when it is dropped, or when this process does.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

/// Runs the server, and kills its whole process group once standard input closes. A line before that keeps its folder.
const WATCHDOG: &str =
    r#""$@" </dev/null >>"$3/log.txt" 2>&1 & read -r keep || { kill -9 $!; rm -rf "$3"; }; kill -9 0"#;
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until there is an answer.
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Below the range that the system hands out, so that it is still free when a killed server comes back.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| AtomicU16::new(13_000 + (std::process::id() % 16) as u16 * 1000));
    until("a port is free", || {
        Some(NEXT.fetch_add(1, Ordering::Relaxed)).filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
    })
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().find(|folder| folder.join("scripts/server").exists()).unwrap()
}

pub struct Server {
    pub port: u16,
    folder: PathBuf,
    /// Those of `scripts/server`.
    pub arguments: Vec<String>,
    env: Vec<(&'static str, PathBuf)>,
    watchdog: Option<Child>,
}

impl Server {
    pub fn redis(options: &[&str]) -> Self {
        Self::redis_with(options, Vec::new())
    }

    pub fn redis_with(options: &[&str], env: Vec<(&'static str, PathBuf)>) -> Self {
        let mut server = Self::new("redis", options.iter().map(|option| option.to_string()).collect(), "");
        server.env = env;
        server.started()
    }

    pub fn rabbitmq(configuration: &str) -> Self {
        Self::new("rabbitmq", vec![free_port().to_string(), free_port().to_string()], configuration).started()
    }

    /// Another node in this broker's cluster.
    pub fn joined_by_another(&self) -> Self {
        let options = vec![free_port().to_string(), self.arguments[4].clone()];
        let node = Self::new("rabbitmq", options, "");
        let listed = |(server, place): (&Self, u8)| {
            format!("cluster_formation.classic_config.nodes.{place} = fanfold{}@localhost\n", server.port)
        };
        let nodes = String::from_iter([self, &node].into_iter().zip(1..).map(listed));
        let configuration = format!("cluster_formation.peer_discovery_backend = classic_config\n{nodes}");
        std::fs::write(node.folder.join("extra.conf"), configuration).unwrap();
        std::fs::copy(self.folder.join(".erlang.cookie"), node.folder.join(".erlang.cookie")).unwrap();
        node.started()
    }

    /// Runs `rabbitmqctl` on it, and returns what that prints.
    pub fn control(&self, words: &[&str]) -> String {
        let mut command = Command::new(repository().join("scripts/server"));
        let output = command.arg("rabbitmqctl").args(&self.arguments[1..]).args(words).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn started(mut self) -> Self {
        self.start();
        self
    }

    fn new(kind: &str, options: Vec<String>, configuration: &str) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap().keep(), free_port());
        std::fs::write(folder.join("extra.conf"), configuration).unwrap();
        let arguments =
            [kind.into(), folder.display().to_string(), port.to_string()].into_iter().chain(options).collect();
        Self { port, folder, arguments, env: Vec::new(), watchdog: None }
    }

    pub fn url(&self) -> String {
        format!("{}://127.0.0.1:{}", if self.arguments[0] == "redis" { "redis" } else { "amqp" }, self.port)
    }

    pub fn start(&mut self) {
        let mut command = Command::new("sh");
        command
            .args(["-c", WATCHDOG, "sh"])
            .arg(repository().join("scripts/server"))
            .args(&self.arguments)
            .envs(self.env.clone());
        self.watchdog = Some(
            command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
        );
        let what = format!(
            "{} listens; `make test` installs it, and {}/log.txt is its log",
            self.arguments[0],
            self.folder.display()
        );
        until(&what, || TcpStream::connect(("127.0.0.1", self.port)).ok());
    }

    /// With SIGKILL, keeping its files.
    pub fn kill(&mut self) {
        if let Some(mut watchdog) = self.watchdog.take() {
            std::io::Write::write_all(watchdog.stdin.as_mut().unwrap(), b"keep\n").unwrap();
            watchdog.wait().unwrap();
            until("the server is gone", || TcpStream::connect(("127.0.0.1", self.port)).err());
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let _still_being_written = std::fs::remove_dir_all(&self.folder);
    }
}
