//! The Lua scripts, and how to call them.

use std::sync::LazyLock;

use fanfold_common::encode;
use fanfold_common::ids::Hex;
use fanfold_common::records::AttemptReport;
use redis::{Cmd, RedisWrite, ToRedisArgs};

use super::keys::Keys;

/// Lua's `unpack` fails near 8,000 values, so longer lists go in several commands.
pub const CHUNK: usize = 1000;

pub struct Script {
    pub source: &'static str,
    hash: LazyLock<String>,
}

macro_rules! scripts {
    ($($name:ident = $file:literal),* $(,)?) => {$(
        pub static $name: Script = {
            const SOURCE: &str = concat!(include_str!("lua/prelude.lua"), include_str!(concat!("lua/", $file)));
            Script { source: SOURCE, hash: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()) }
        };
    )*};
}

scripts! {
    UPLOAD = "upload.lua",
    NOTE_UPLOAD = "note_upload.lua",
    CACHE = "cache.lua",
    SUBMIT = "submit.lua",
    DISCARD = "discard.lua",
    UPDATE_CONTROLS = "update_controls.lua",
    ERASE = "erase.lua",
    HEARTBEAT = "heartbeat.lua",
    LEAVE = "leave.lua",
    REPORT = "report.lua",
    REVOKE = "revoke.lua",
    LIMIT = "limit.lua",
    LEAD = "lead.lua",
    RECOVER = "recover.lua",
    WORKERS = "workers.lua",
    PERMISSIONS = "permissions.lua",
    READ = "read.lua",
    FENCED = "fenced.lua",
}

/// A script and its arguments, in one buffer: `redis::ScriptInvocation` would allocate for each of thousands.
pub struct Call {
    pub script: &'static Script,
    pub command: Cmd,
}

impl Script {
    /// A key that never exists is added. While a cluster moves the slot, Redis refuses any script that lacks one of its
    /// keys, so none can run with only some of its data at hand.
    pub fn on(&'static self, keys: &[&String]) -> Call {
        let mut command = redis::cmd("EVALSHA");
        command.arg(&*self.hash).arg(keys.len() + 1).arg(keys).arg(format!("{} absent", keys[0]));
        Call { script: self, command }
    }
}

impl Call {
    pub fn arg(&mut self, arg: impl ToRedisArgs) -> &mut Self {
        self.command.arg(arg);
        self
    }

    /// Adds reports in the form that `report` in the prelude reads.
    pub fn reports(&mut self, keys: &Keys, reports: &[AttemptReport]) -> &mut Self {
        let page = |report: &AttemptReport| report.fill.as_ref().map(|(address, _)| (address.run, address.page));
        for section in reports.chunk_by(|a, b| page(a) == page(b)).flat_map(|section| section.chunks(CHUNK)) {
            let place = page(&section[0]).map(|(run, page)| (keys.bundle(run), keys.slots(run, page)));
            self.arg(place.unwrap_or_default()).arg(section.len());
            section.iter().for_each(|report| _ = self.arg(Id(report.token.hex())));
            for report in section {
                match &report.fill {
                    Some((address, slot)) => self.arg((address.path.as_str(), encode(slot))),
                    None => self.arg(("", "")),
                };
            }
        }
        self
    }
}

/// A token or a worker's id as an argument, with no allocation: several are written for every item.
pub struct Id(pub Hex<16>);

impl ToRedisArgs for Id {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        out.write_arg(self.0.as_str().as_bytes());
    }
}
