//! Connects to the fleet's store.

use std::sync::Arc;

use anyhow::{Context, Result};
use fanfold_runtime::config::Config;
use fanfold_store::StoreError;
use fanfold_store::redis::RedisStore;

use crate::Client;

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

/// A client needs only Redis.
pub async fn client(config: &Config) -> Result<Client> {
    Ok(Client::new(store(config).await?))
}
