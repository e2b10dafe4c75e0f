//! Connections. `redis::aio::ConnectionManager` keeps one that has timed out or whose server was demoted, so these
//! drop theirs after any error.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Arg, Cmd, FromRedisValue, RedisError, RedisResult};
use tokio::sync::Mutex;
use url::Url;

use super::script::{Call, Script};
use super::server::Server;
use crate::{Result, StoreError};

/// A request's timeout grows with its size, so that a large value still crosses a link as slow as this.
const SLOWEST_BYTES_PER_MS: usize = 250;

#[derive(Clone, Copy)]
struct Request<'r> {
    command: &'r Cmd,
    /// The script to load if the server does not know it.
    script: Option<&'static Script>,
    reply_bytes: usize,
}

impl<'r> Request<'r> {
    fn of_command(command: &'r Cmd) -> Self {
        Self { command, script: None, reply_bytes: 0 }
    }

    fn of_call(call: &'r Call) -> Self {
        Self { script: Some(call.script), ..Self::of_command(&call.command) }
    }

    fn time_to_cross(self) -> Duration {
        let sent = self.command.args_iter().map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() } else { 0 });
        Duration::from_millis(((sent.sum::<usize>() + self.reply_bytes) / SLOWEST_BYTES_PER_MS) as u64)
    }

    async fn send<T: FromRedisValue>(self, socket: &mut MultiplexedConnection) -> RedisResult<T> {
        match (self.command.query_async(socket).await, self.script) {
            (Err(error), Some(script)) if error.code() == Some("NOSCRIPT") => {
                redis::cmd("SCRIPT").arg("LOAD").arg(script.source).exec_async(socket).await?;
                self.command.query_async(socket).await
            }
            (answer, _) => answer,
        }
    }

    fn explain(self, error: RedisError, server: &Server) -> StoreError {
        match error.code() {
            Some("NOPERM") => server.refused(format!("denies a request ({error}); docs/deploying.md has the ACL")),
            Some("ASK" | "TRYAGAIN") => {
                server.unavailable("the namespace is being moved to another shard, and waits for that")
            }
            // A passing state of the server, such as OOM, READONLY, LOADING or MOVED, has a code of its own.
            Some("ERR" | "WRONGTYPE") if self.script.is_some() => StoreError::Script(error.to_string()),
            _ => server.unavailable(error),
        }
    }
}

/// One socket to one Redis process. It never reconnects, so all of its answers come from one history.
pub struct Connection {
    server: Arc<Server>,
    socket: MultiplexedConnection,
    timeout: Duration,
    pub url: Url,
}

impl Connection {
    pub async fn open(server: &Arc<Server>, url: Url, timeout: Duration) -> Result<Self> {
        Ok(Self { server: server.clone(), socket: server.connect(&url, timeout).await?, timeout, url })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.query_large(command, 0).await
    }

    /// For a reply of up to about `reply_bytes`.
    pub async fn query_large<T: FromRedisValue>(&self, command: &Cmd, reply_bytes: usize) -> Result<T> {
        self.answer(Request { reply_bytes, ..Request::of_command(command) }).await
    }

    pub async fn call<T: FromRedisValue>(&self, call: &Call) -> Result<T> {
        self.answer(Request::of_call(call)).await
    }

    async fn answer<T: FromRedisValue>(&self, request: Request<'_>) -> Result<T> {
        self.exchange(request).await.map_err(|error| request.explain(error, &self.server))
    }

    async fn exchange<T: FromRedisValue>(&self, request: Request<'_>) -> RedisResult<T> {
        let timeout = self.timeout + request.time_to_cross();
        let answer = tokio::time::timeout(timeout, request.send(&mut self.socket.clone())).await;
        answer.unwrap_or_else(|_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into()))
    }
}

/// A connection that is opened when it is needed, and again after it has failed.
pub struct Link {
    server: Arc<Server>,
    timeout: Duration,
    current: Mutex<Option<Arc<Connection>>>,
}

impl Link {
    pub fn new(server: &Arc<Server>, timeout: Duration) -> Self {
        Self { server: server.clone(), timeout, current: Mutex::default() }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.query_large(command, 0).await
    }

    /// For a reply of up to about `reply_bytes`.
    pub async fn query_large<T: FromRedisValue>(&self, command: &Cmd, reply_bytes: usize) -> Result<T> {
        self.answer(Request { reply_bytes, ..Request::of_command(command) }).await
    }

    pub async fn call<T: FromRedisValue>(&self, call: &Call) -> Result<T> {
        self.answer(Request::of_call(call)).await
    }

    /// Drops the connection if it leads anywhere but to `primary`.
    pub async fn follow(&self, primary: &Url) {
        self.current.lock().await.take_if(|connection| connection.url != *primary);
    }

    /// A server closes connections that are idle, and that shows only at their next use. So a request that meets a
    /// closed one is sent once more.
    async fn answer<T: FromRedisValue>(&self, request: Request<'_>) -> Result<T> {
        let mut is_repeat = false;
        loop {
            let used = self.connection().await?;
            let error = match used.exchange(request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            self.current.lock().await.take_if(|connection| Arc::ptr_eq(connection, &used));
            if !error.is_connection_dropped() || std::mem::replace(&mut is_repeat, true) {
                return Err(request.explain(error, &self.server));
            }
        }
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        let mut current = self.current.lock().await;
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let connection = Connection::open(&self.server, self.server.locate().await?, self.timeout).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }
}
