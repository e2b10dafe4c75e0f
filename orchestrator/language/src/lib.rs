//! The workflow language: from a file's text to a checked [`Program`] whose templates can be rendered.
//!
//! `document` parses YAML, `form` reads its keys, and `compile` resolves names and builds the `program`.

pub mod cell;
mod certainty;
mod compile;
pub mod data;
mod document;
pub mod field;
mod form;
mod graph;
pub mod input;
pub mod model;
pub mod policy;
mod problem;
pub mod program;
pub mod queued;
pub mod reducer;
pub mod rows;
mod rules;
pub mod template;
pub mod vote;

pub use self::form::json_schema;
pub use self::problem::{Problems, suggest};
pub use self::program::Program;
