//! The commands that Fanfold sends, and whether the user's ACL allows them.

use super::{RedisStore, script};
use crate::Result;

/// Each with as many arguments as it needs. `docs/deploying.md` has them as an ACL.
const COMMANDS: [&str; 39] = [
    "DEL KEY",
    "EXISTS KEY",
    "GET KEY",
    "HDEL KEY a",
    "HGET KEY a",
    "HGETALL KEY",
    "HKEYS KEY",
    "HMGET KEY a",
    "HSCAN KEY 0",
    "HSET KEY a a",
    "HSTRLEN KEY a",
    "HVALS KEY",
    "INFO",
    "LLEN KEY",
    "LRANGE KEY 0 0",
    "PERSIST KEY",
    "PEXPIRE KEY 1",
    "PTTL KEY",
    "PUBLISH CHANNEL a",
    "RPUSH KEY a",
    "SADD KEY a",
    "SCARD KEY",
    "SET KEY a",
    "SISMEMBER KEY a",
    "SMEMBERS KEY",
    "SREM KEY a",
    "SUBSCRIBE CHANNEL",
    "TIME",
    "UNLINK KEY",
    "XADD KEY * a a",
    "XRANGE KEY - +",
    "XREAD STREAMS KEY 0",
    "XTRIM KEY MINID 0",
    "ZADD KEY 0 a",
    "ZRANGE KEY 0 0",
    "ZREM KEY a",
    "ZREMRANGEBYSCORE KEY 0 0",
    "ZSCORE KEY a",
    "SCRIPT LOAD a",
];

impl RedisStore {
    /// Refuses a user who lacks something that an orchestrator or a worker needs.
    pub async fn check_permissions(&self) -> Result<()> {
        let keys = &self.keys;
        let spelt = |command: &str| {
            let word = |word| match word {
                "KEY" => &*keys.inbox,
                "CHANNEL" => &*keys.stop_channel,
                word => word,
            };
            Vec::from_iter(command.split(' ').map(word)).join(" ")
        };
        let mut call = script::PERMISSIONS.on(&[&keys.inbox]);
        let denied: Vec<String> = self.data.call(call.arg(&COMMANDS.map(spelt)[..])).await?;
        if denied.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(denied.iter().filter_map(|command| command.split(' ').next())).join(", ");
        Err(self.server.refused(format!("does not allow its user {names}; docs/deploying.md has the ACL to give it")))
    }
}
