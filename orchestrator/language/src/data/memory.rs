//! Roughly how much memory values take. A table of short fields takes some fifteen times its JSON.

use std::sync::Arc;

use super::{List, Map, Value};

/// Besides their members.
const LIST_BYTES: usize = 96;
const OBJECT_BYTES: usize = 224;
const ELEMENT_BYTES: usize = 40;
/// A key, and its place in the object.
const FIELD_BYTES: usize = 72;
/// Shorter text is kept in the value itself.
const SHORT_TEXT: usize = 22;

/// What some JSON will take once it is parsed.
pub fn memory_to_parse(json: &str) -> usize {
    let mut total = json.len();
    let mut is_in_text = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => _ = bytes.next(),
            (b'[', false) => total += LIST_BYTES + ELEMENT_BYTES,
            (b'{', false) => total += OBJECT_BYTES + ELEMENT_BYTES,
            (b',', false) => total += ELEMENT_BYTES,
            (b':', false) => total += FIELD_BYTES,
            _ => {}
        }
    }
    total
}

/// What dropping a value would free. The parts that it shares with others are left out, and are not gone through.
pub fn own_memory(value: &Value) -> usize {
    // One reference is the value's, and one is the caller's of this.
    fn is_own<T: ?Sized>(reference: &Arc<T>) -> bool {
        Arc::strong_count(reference) <= 2
    }
    if let Some(text) = value.as_str() {
        return if text.len() > SHORT_TEXT && value.to_str().as_ref().is_some_and(is_own) { text.len() } else { 0 };
    }
    let of_list = |list: Arc<List>| list.items.iter().map(|item| ELEMENT_BYTES + own_memory(item)).sum::<usize>();
    let of_map =
        |map: Arc<Map>| map.fields.values().map(|field| ELEMENT_BYTES + FIELD_BYTES + own_memory(field)).sum::<usize>();
    (value.downcast_object().filter(is_own).map(|list| LIST_BYTES + of_list(list)))
        .or_else(|| value.downcast_object().filter(is_own).map(|map| OBJECT_BYTES + of_map(map)))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::{list, parse};

    #[test]
    fn the_estimate_is_near_the_count_and_shared_parts_count_once() {
        let row = format!(r#"{{"id":1,"text":"{}\",:[{{"}}"#, "x".repeat(100));
        let json = format!("[{}]", vec![row; 100].join(","));
        let table = parse(&json).unwrap();
        let (counted, estimated) = (own_memory(&table), memory_to_parse(&json));
        assert!(counted > 3 * json.len() && (counted..counted * 11 / 10).contains(&estimated), "{counted} {estimated}");
        assert_eq!(own_memory(&list(vec![table.clone()])), LIST_BYTES + ELEMENT_BYTES);
    }
}
