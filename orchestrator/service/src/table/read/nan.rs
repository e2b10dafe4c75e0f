//! Python writes a missing number as `NaN`, which JSON does not have.

use std::io::{self, BufRead, Read};

/// Passes JSON on with `null` for each `NaN` that is outside a string.
pub struct NanAsNull<R> {
    inner: R,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Between,
    InString,
    AfterBackslash,
    /// After the `N`, and after the `a`.
    InNan,
    EndingNan,
    /// The last `l` of `null` has yet to be given.
    AfterNan,
}

impl<R> NanAsNull<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, place: Place::Between }
    }
}

impl<R: BufRead> Read for NanAsNull<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.inner.fill_buf()?;
        let mut taken = 0;
        let mut given = 0;
        for out in buffer {
            let next = bytes.get(taken).filter(|_| !matches!(self.place, Place::AfterNan));
            taken += usize::from(next.is_some());
            (self.place, *out) = match (self.place, next.copied()) {
                (Place::AfterNan, _) => (Place::Between, b'l'),
                (_, None) => break,
                (Place::Between, Some(b'N')) => (Place::InNan, b'n'),
                (Place::InNan, Some(b'a')) => (Place::EndingNan, b'u'),
                (Place::EndingNan, Some(b'N')) => (Place::AfterNan, b'l'),
                // Any other word that starts so is not JSON, and must not become it.
                (Place::InNan | Place::EndingNan, Some(_)) => (Place::Between, b'?'),
                (Place::InString, Some(b'\\')) => (Place::AfterBackslash, b'\\'),
                (Place::InString, Some(b'"')) => (Place::Between, b'"'),
                (Place::Between, Some(b'"')) => (Place::InString, b'"'),
                (Place::InString | Place::AfterBackslash, Some(byte)) => (Place::InString, byte),
                (Place::Between, Some(byte)) => (Place::Between, byte),
            };
            given += 1;
        }
        self.inner.consume(taken);
        Ok(given)
    }
}
