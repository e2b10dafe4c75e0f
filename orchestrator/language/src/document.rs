//! YAML, with the place of every value kept for error messages.

use std::fmt;
use std::sync::Arc;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use super::data::{self, Parsed, Value, visit_scalars};
use super::problem::{Problem, Span};

#[derive(Clone, Debug)]
pub struct At<T> {
    pub value: T,
    pub span: Span,
}

pub type Node = At<Tree>;

#[derive(Clone, Debug)]
pub enum Tree {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(At<Arc<str>>, Node)>),
}

impl Tree {
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    /// The value as written, with no template rendered.
    pub fn literal(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => data::list(items.iter().map(|item| item.value.literal()).collect()),
            Self::Map(entries) => {
                data::object(entries.iter().map(|(key, node)| (key.value.clone(), node.value.literal())).collect())
            }
        }
    }
}

pub fn parse(text: &str) -> Result<Node, Problem> {
    from_yaml(text).map(placed)
}

pub fn parse_value(text: &str) -> Result<Value, Problem> {
    from_yaml(text).map(|Parsed(value)| value)
}

fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, Problem> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_nodes: 1_000_000, max_depth: 100, enforce_alias_anchor_ratio: false },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
        let remedy = match error.budget_breach() {
            Some(_) => "this is past a limit on size or nesting: move large data to `files` or the input",
            None => "check the indentation, and put quotes around any value that starts with `{{` or holds `: `",
        };
        Problem::invalid(error.location().map_or(0..0, span), format!("this is not valid YAML: {cause}"), remedy)
    })
}

fn span(location: Location) -> Span {
    let start = location.span().byte_offset().unwrap_or(0) as usize;
    start..start + location.span().byte_len().unwrap_or(0) as usize
}

fn placed<T>(spanned: Spanned<T>) -> At<T> {
    At { value: spanned.value, span: span(spanned.defined) }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder)
    }
}

struct Builder;

impl<'de> Visitor<'de> for Builder {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    visit_scalars!(Tree::Scalar);

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Tree, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element()? {
            items.push(placed(item));
        }
        Ok(Tree::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Tree, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, node)) = source.next_entry::<Spanned<Tree>, _>()? {
            let At { value: Tree::Scalar(key), span } = placed(key) else {
                return Err(serde::de::Error::custom("a key must be text, so this may be a template without quotes"));
            };
            entries.push((At { value: data::text(&key).into(), span }, placed(node)));
        }
        Ok(Tree::Map(entries))
    }
}
