//! Connects to the fleet's servers.

use std::sync::Arc;

use anyhow::{Context, Result};
use fanfold_broker::amqp::AmqpQueue;
use fanfold_broker::{Broker, Queue};
use fanfold_runtime::config::Config;
use fanfold_service::Client;
use fanfold_store::StoreError;
use fanfold_store::redis::RedisStore;

pub async fn store(config: &Config) -> Result<Arc<RedisStore>> {
    let address = config
        .redis_url
        .as_ref()
        .context("a fleet needs Redis; set `redis_url` in fanfold.toml, or FANFOLD_REDIS_URL")?;
    match RedisStore::connect(address, config).await {
        Ok(store) => Ok(Arc::new(store)),
        Err(StoreError::Unavailable(cause)) => {
            anyhow::bail!("{cause}; check that it is running, and that `redis_url` is right")
        }
        Err(error) => Err(error.into()),
    }
}

pub fn broker(config: &Config) -> Result<Broker> {
    let address = config
        .amqp_url
        .as_ref()
        .context("a fleet needs RabbitMQ; set `amqp_url` in fanfold.toml, or FANFOLD_AMQP_URL")?;
    Ok(Broker::new(address, config)?)
}

pub async fn queue(config: &Config) -> Result<Arc<dyn Queue>> {
    match AmqpQueue::connect(broker(config)?, &config.namespace).await {
        Ok(queue) => Ok(Arc::new(queue)),
        Err(cause) => anyhow::bail!("{cause}; check that it is running, and that `amqp_url` is right"),
    }
}

/// A client needs only Redis.
pub async fn client(config: &Config) -> Result<Client> {
    Ok(Client::new(store(config).await?))
}
