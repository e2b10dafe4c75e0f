//! Reads a document into forms. Unlike `serde` it goes on after a mistake, so that all can be reported at once.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::document::{At, Node, Tree};
use crate::field::{Typed, mismatch};
use crate::problem::{Problem, suggest};

pub trait Read: Sized {
    /// Returns nothing only after adding a problem.
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self>;
    fn schema(generator: &mut SchemaGenerator) -> Schema;
}

/// A key of a form. Its span is that of the key itself.
pub struct Key<T> {
    pub name: &'static str,
    /// Holds no value if the key is there but its value could not be read.
    pub written: Option<At<Option<T>>>,
}

impl<T> Key<T> {
    pub fn get(&self) -> Option<&T> {
        self.written.as_ref()?.value.as_ref()
    }

    pub fn span(&self) -> Option<std::ops::Range<usize>> {
        self.written.as_ref().map(|key| key.span.clone())
    }

    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }
}

impl<T: Copy> Key<T> {
    pub fn copied(&self) -> Option<T> {
        self.get().copied()
    }
}

impl<T: Read> JsonSchema for Key<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::schema(generator)
    }
}

/// Declares a mapping with known keys: its type, its reader and its JSON Schema.
macro_rules! form {
    ($(#[$meta:meta])* $form:ident needs [$($required:literal),*] { $($(#[$doc:meta])* $field:ident $key:literal: $type:ty,)* }) => {
        #[derive(schemars::JsonSchema)]
        $(#[$meta])*
        #[schemars(deny_unknown_fields, extend("required" = [$($required),*]))]
        pub struct $form {
            $($(#[$doc])* #[schemars(rename = $key)] pub $field: Key<$type>,)*
            /// Whether a key was unknown, and so may be a misspelling of one that seems to be missing.
            #[schemars(skip)]
            pub has_strays: bool,
        }

        impl $form {
            pub const KEYS: &[&str] = &[$($key),*];
        }

        impl Read for $form {
            fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
                let mut form = Self { $($field: Key { name: $key, written: None },)* has_strays: false };
                let entries = read::entries(key, node, Self::KEYS, problems)?;
                for (name, value) in entries {
                    let span = name.span.clone();
                    match &*name.value {
                        $($key => form.$field.written = Some(At { value: Read::read($key, value, problems), span }),)*
                        _ => {
                            form.has_strays = true;
                            problems.push(stray_key(name, key, Self::KEYS));
                        }
                    }
                }
                if !form.has_strays {
                    read::require(key, node, entries, &[$($required),*], problems);
                }
                Some(form)
            }

            fn schema(generator: &mut SchemaGenerator) -> Schema {
                generator.subschema_for::<Self>()
            }
        }
    };
}
pub(super) use form;

type Entry = (At<Arc<str>>, Node);

pub fn entries<'n>(key: &str, node: &'n Node, keys: &[&str], problems: &mut Vec<Problem>) -> Option<&'n [Entry]> {
    if let Tree::Map(entries) = &node.value {
        return Some(entries);
    }
    let remedy = match keys {
        [] => "write `name: …` lines under it".into(),
        _ => format!("write `key: value` lines under it; {}", suggest("", keys.iter().copied())),
    };
    problems.push(Problem::invalid(node.span.clone(), format!("`{key}` must be a map"), remedy));
    None
}

pub fn require(key: &str, node: &Node, entries: &[Entry], required: &[&str], problems: &mut Vec<Problem>) {
    for missing in required.iter().filter(|name| entries.iter().all(|(written, _)| *written.value != ***name)) {
        problems.push(Problem::invalid(
            node.span.clone(),
            format!("`{key}` has no `{missing}`"),
            format!("add `{missing}: …`"),
        ));
    }
}

impl<T: Typed> Read for T {
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        let value = node.value.literal();
        let typed = T::from_value(&value);
        if typed.is_none() {
            let is_template = value.as_str().is_some_and(|text| text.contains("{{"));
            let remedy = if is_template {
                "write the value itself: this key takes no template".into()
            } else {
                format!("write {}", T::expected())
            };
            problems.push(Problem::invalid(node.span.clone(), mismatch::<T>(key, &value), remedy));
        }
        typed
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        T::schema()
    }
}

/// A value that may be or hold templates, and that must render to a `T`.
pub struct Templated<T>(pub Node, PhantomData<T>);

impl<T: Typed> Read for Templated<T> {
    fn read(_: &str, node: &Node, _: &mut Vec<Problem>) -> Option<Self> {
        Some(Self(node.clone(), PhantomData))
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        let with_templates = json_schema!({ "type": "array", "contains": { "type": "string", "pattern": "\\{[{%]" } });
        json_schema!({ "anyOf": [T::schema(), { "type": "string", "pattern": "\\{[{%]" }, with_templates] })
    }
}

/// A map whose keys the workflow's author chooses. An entry that could not be read keeps its name.
pub struct Named<T>(pub Vec<(At<Arc<str>>, Option<T>)>);

impl<T: Read> Read for Named<T> {
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        let entries = entries(key, node, &[], problems)?;
        Some(Self(entries.iter().map(|(name, node)| (name.clone(), T::read(&name.value, node, problems))).collect()))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "additionalProperties": T::schema(generator) })
    }
}

impl<T: Read> Read for At<T> {
    fn read(key: &str, node: &Node, problems: &mut Vec<Problem>) -> Option<Self> {
        T::read(key, node, problems).map(|value| At { value, span: node.span.clone() })
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        T::schema(generator)
    }
}
