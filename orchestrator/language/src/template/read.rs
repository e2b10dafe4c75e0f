use crate::data::Value;

/// A name from outside the template, with the fields that are taken from it.
#[derive(Clone, Debug)]
pub struct Read {
    pub path: Vec<String>,
    pub guard: Guard,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guard {
    None,
    /// `default` or `is defined` allows for any part of the path to be missing.
    Optional,
    /// Only one branch of an `if` sets this name, so after it the name may still mean something outside.
    MaybeLocal,
}

impl Read {
    pub fn name(&self) -> &str {
        &self.path[0]
    }

    /// As much of the path as exists. It is undefined for the name of a function.
    pub(super) fn value(&self, scope: &Value) -> Value {
        let (reached, found) = self.lookup(scope);
        if found > 0 { reached } else { Value::UNDEFINED }
    }

    /// Follows the path as far as it goes, and says how many of its parts were found.
    pub(super) fn lookup(&self, scope: &Value) -> (Value, usize) {
        let mut reached = scope.clone();
        for (found, part) in self.path.iter().enumerate() {
            match reached.get_attr(part) {
                Ok(next) if !next.is_undefined() => reached = next,
                _ => return (reached, found),
            }
        }
        (reached, self.path.len())
    }
}
