//! Reads the entries that scripts add to the leader's inbox.

use fanfold_common::limits::ITEM_BYTES;
use fanfold_common::records::Notice;

use super::parse;
use crate::{Result, StoreError, decode};

/// A stream entry: its id, then its fields and values. The first field says what kind of notice it is.
pub type Entry = (String, Vec<(Vec<u8>, Vec<u8>)>);

const MOST_ENTRIES_PER_READ: usize = 512;

/// How many entries to read next. Redis cannot bound a stream's read in bytes, so this follows their recent sizes.
pub struct ReadSize {
    pub entries: usize,
}

impl ReadSize {
    /// About what one read brings.
    pub const BYTES: usize = ITEM_BYTES;

    pub fn new() -> Self {
        Self { entries: 1 }
    }

    /// Takes what a read has brought, and returns its bytes.
    pub fn follow(&mut self, entries: &[Entry]) -> usize {
        let size = |(_, fields): &Entry| fields.iter().map(|(_, value)| value.len()).sum::<usize>();
        if let Some(largest) = entries.iter().map(size).max() {
            self.entries = (Self::BYTES / largest.max(1)).min(4 * self.entries).clamp(1, MOST_ENTRIES_PER_READ);
        }
        entries.iter().map(size).sum()
    }
}

/// An entry that a later version wrote is passed over, since failing on it would stop every leader in turn.
pub fn read_entry(fields: &[(Vec<u8>, Vec<u8>)], notices: &mut Vec<Notice>) {
    if let Err(error) = try_read_entry(fields, notices) {
        tracing::error!("passing over a notice: {error}");
    }
}

fn try_read_entry(fields: &[(Vec<u8>, Vec<u8>)], notices: &mut Vec<Notice>) -> Result<()> {
    let Some(((kind, subject), pairs)) = fields.split_first() else { return Ok(()) };
    match kind.as_slice() {
        b"submitted" => {
            for (id, key) in pairs {
                notices.push(Notice::Submitted(parse(id)?, parse(key)?));
            }
        }
        b"run" => notices.push(Notice::RunChanged(parse(subject)?)),
        b"workers" => notices.push(Notice::WorkersChanged),
        b"started" => {
            for (worker, tokens) in pairs {
                for token in tokens.split(|byte| *byte == b' ') {
                    notices.push(Notice::Started(parse(worker)?, parse(token)?));
                }
            }
        }
        b"landed" => {
            let mut parts =
                std::str::from_utf8(subject).map_err(|error| StoreError::Unreadable(error.to_string()))?.split('\0');
            while let Some((token, slot)) = parts.next().zip(parts.next()) {
                let token = parse(token)?;
                notices.push(match (!slot.is_empty()).then(|| decode(slot.as_bytes())).transpose() {
                    Ok(slot) => Notice::Reported(token, slot),
                    Err(_) => Notice::Unreadable(token),
                });
            }
        }
        _ => return Err(StoreError::Unreadable("an unknown kind of notice".into())),
    }
    Ok(())
}
