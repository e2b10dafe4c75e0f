//! Connects to RabbitMQ, with timeouts, and with errors that hold its address and never its password.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use fanfold_runtime::config::{Address, Addresses, Config};
use futures::future::select_ok;
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::AMQPUri;
use lapin::{Connection, DefaultConnectionBuilder};

use super::{QueueError, Result};

/// lapin has no timeouts of its own, and a silent or blocked connection fails no call.
const PATIENCE: Duration = Duration::from_secs(10);

/// A node that has not answered by then is not given up, but the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Broker(Arc<Settings>);

struct Settings {
    addresses: Addresses,
    uris: Vec<AMQPUri>,
    ca: Option<String>,
}

impl Broker {
    pub fn new(addresses: &Addresses, config: &Config) -> Result<Self> {
        fanfold_runtime::tls::install_provider();
        let uris = addresses.iter().map(|address| uri_of(address, config.lease)).collect::<Result<_>>()?;
        let ca = config.tls_ca().map_err(|error| QueueError(error.to_string()))?;
        Ok(Self(Arc::new(Settings { addresses: addresses.clone(), uris, ca })))
    }

    /// Connects to the first node that answers.
    pub async fn connect(&self) -> Result<Connection> {
        let attempts = self.0.uris.iter().zip(0..).map(|(uri, place)| {
            Box::pin(async move {
                tokio::time::sleep(HEAD_START * place).await;
                let tls = OwnedTLSConfig { identity: None, cert_chain: self.0.ca.clone() };
                DefaultConnectionBuilder::new()?.with_uri(uri.clone()).with_tls_config(tls).connect().await
            })
        });
        self.answer(select_ok(attempts)).await.map(|(connection, _slower)| connection)
    }

    pub fn error(&self, cause: impl Display) -> QueueError {
        QueueError(format!("cannot use RabbitMQ at {}: {cause}", self.0.addresses))
    }

    pub async fn answer<T>(&self, request: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(PATIENCE, request).await.map_err(|_| self.error("it does not answer"))?;
        answer.map_err(|error| self.error(error))
    }
}

fn uri_of(address: &Address, lease: Duration) -> Result<AMQPUri> {
    let mut uri: AMQPUri =
        address.expose().as_str().parse().map_err(|_| QueueError("`amqp_url` is malformed".into()))?;
    // A trailing slash names the virtual host "", which nobody means.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    // Either side gives up on the other after two missed heartbeats, which leaves time to reconnect within a lease.
    uri.query.heartbeat.get_or_insert((lease.as_secs() / 3).clamp(1, 60) as u16);
    uri.query.connection_timeout.get_or_insert(PATIENCE.as_millis() as u64);
    Ok(uri)
}
