//! Connections. `redis::aio::ConnectionManager` keeps one that has timed out or whose server was demoted, so these
//! drop theirs after any error.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult};
use tokio::sync::Mutex;
use url::Url;

use super::script::Call;
use super::server::Server;
use crate::{Result, StoreError};

/// One socket to one Redis process. It never reconnects, so all of its answers come from one history.
pub struct Connection {
    server: Arc<Server>,
    socket: MultiplexedConnection,
    pub url: Url,
}

impl Connection {
    pub async fn open(server: &Arc<Server>, url: Url, timeout: Duration) -> Result<Self> {
        Ok(Self { server: server.clone(), socket: server.connect(&url, timeout).await?, url })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        command.query_async(&mut self.socket.clone()).await.map_err(|error| self.server.unavailable(error))
    }

    pub async fn call<T: FromRedisValue>(&self, call: &Call) -> Result<T> {
        self.call_loading(call).await.map_err(|error| match error.code() {
            // A passing state of the server, such as OOM, READONLY or LOADING, has a code of its own.
            Some("ERR" | "WRONGTYPE") => StoreError::Script(error.to_string()),
            _ => self.server.unavailable(error),
        })
    }

    async fn call_loading<T: FromRedisValue>(&self, call: &Call) -> RedisResult<T> {
        let socket = &mut self.socket.clone();
        match call.command.query_async(socket).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                redis::cmd("SCRIPT").arg("LOAD").arg(call.script.source).exec_async(socket).await?;
                call.command.query_async(socket).await
            }
            answer => answer,
        }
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
        let connection = self.connection().await?;
        self.keep_if_sound(&connection, connection.query(command).await).await
    }

    pub async fn call<T: FromRedisValue>(&self, call: &Call) -> Result<T> {
        let connection = self.connection().await?;
        self.keep_if_sound(&connection, connection.call(call).await).await
    }

    /// Drops the connection if it leads anywhere but to `primary`.
    pub async fn follow(&self, primary: &Url) {
        self.current.lock().await.take_if(|connection| connection.url != *primary);
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        let mut current = self.current.lock().await;
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let connection = Connection::open(&self.server, self.server.locate().await?, self.timeout).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }

    async fn keep_if_sound<T>(&self, used: &Arc<Connection>, answer: Result<T>) -> Result<T> {
        if answer.is_err() {
            self.current.lock().await.take_if(|connection| Arc::ptr_eq(connection, used));
        }
        answer
    }
}
