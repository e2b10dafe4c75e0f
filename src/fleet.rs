//! Connects to the fleet's servers.

use std::sync::Arc;

use anyhow::{Context, Result};
use fanfold_broker::Broker;
use fanfold_broker::amqp::AmqpQueue;
use fanfold_runtime::config::Config;
pub use fanfold_service::fleet::{client, store};

pub fn broker(config: &Config) -> Result<Broker> {
    let address = config
        .amqp_url
        .as_ref()
        .context("a fleet needs RabbitMQ; set `amqp_url` in fanfold.toml, or FANFOLD_AMQP_URL")?;
    Ok(Broker::new(address, config)?)
}

pub async fn queue(config: &Config) -> Result<Arc<AmqpQueue>> {
    match AmqpQueue::connect(broker(config)?, &config.namespace).await {
        Ok(queue) => Ok(Arc::new(queue)),
        Err(cause) => anyhow::bail!("{cause}; check that it is running, and that `amqp_url` is right"),
    }
}
