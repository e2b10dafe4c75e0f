//! Gathers a run's input from `--input` and `--set`, and refuses whatever the workflow could not use.

mod rows;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow};
use encoding_rs::Encoding;
use fanfold_common::failure::Failure;
use fanfold_common::limits::{MIB, ROW_BYTES};
use fanfold_common::run::{DecimalMark, Row, TextInput};
use fanfold_common::{Json, to_json};
use fanfold_language::data::Value;
use fanfold_language::input::Need;
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use fanfold_runtime::memory;

use self::rows::Problems;
use crate::table::Format;
use crate::table::read::{Quotes, Source, Spaces, Wanted};

/// Where a run's input comes from, and how it is read. Each field is the command-line option of that name.
#[derive(Default)]
pub struct Input {
    pub input: Option<PathBuf>,
    pub set: Vec<(String, String)>,
    pub each: Option<PathBuf>,
    pub format: Option<Format>,
    pub delimiter: Option<u8>,
    pub quotes: Option<Quotes>,
    pub spaces: Option<Spaces>,
    pub decimal: Option<DecimalMark>,
    pub bad_rows: BadRows,
    pub encoding: Option<&'static Encoding>,
    pub sheet: Option<String>,
    pub limit: Option<NonZeroUsize>,
    pub sample: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Default, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum BadRows {
    /// Nothing runs.
    #[default]
    Refuse,
    /// The others run, and each of these fails alone.
    Fail,
}

/// Checks the input of a run that is not a batch, whichever interface it came by. Returns it as templates will see it.
pub fn check_whole(program: &Arc<Program>, input: &Value, text_input: TextInput) -> Result<Value, Failure> {
    let accepted = RowReader::new(program.clone(), None, text_input).whole(input.clone())?;
    program.check_tests(&accepted).map(|()| accepted)
}

impl Input {
    fn source(&self, path: &Path, format: Format) -> Source {
        let Self { delimiter, quotes, spaces, decimal, encoding, .. } = *self;
        Source { path: path.into(), format, delimiter, quotes, spaces, decimal, encoding, sheet: self.sheet.clone() }
    }

    fn input_format(&self, path: &Path) -> Format {
        self.format.filter(|_| self.each.is_none()).or(Format::of(path)).unwrap_or(Format::Json)
    }

    pub fn text_input(&self) -> TextInput {
        match &self.input {
            Some(path) if self.input_format(path).has_cells() => TextInput::Table,
            _ if self.set.is_empty() => TextInput::None,
            _ => TextInput::Fields(self.set.iter().map(|(name, _)| name.clone()).collect()),
        }
    }

    /// The files that a run of this input reads, which its output must never replace.
    pub fn files(&self, program: &Program) -> Vec<PathBuf> {
        let named = |path: &PathBuf| if path == Path::new("-") { "/dev/stdin".into() } else { path.clone() };
        let files = self.each.iter().chain(&self.input).map(named).chain(program.bundle.0.keys().map(PathBuf::from));
        files.filter_map(|path| path.canonicalize().ok()).filter(|path| path.to_str().is_some()).collect()
    }

    /// The input of a single run, checked.
    pub fn whole(&self, program: &Arc<Program>) -> Result<Json> {
        let input = self.given(program)?;
        let hint = |cause: String| {
            anyhow!("{cause}; supply it with --input FILE or --set KEY=VALUE, or rows with --each FILE")
        };
        let accepted = check_whole(program, &input, self.text_input()).map_err(|failure| hint(failure.to_string()))?;
        let is_missing = |name: &str| data::as_object(&accepted).is_none_or(|fields| !fields.contains_key(name));
        let missing = program.input_fields.iter().find(|(name, need)| **need == Need::Required && is_missing(name));
        // A JSON object may lack a field that only some branch reads. A table as the whole input never has one.
        match missing.filter(|_| self.input.is_none() || data::as_list(&accepted).is_some()) {
            Some((name, _)) => Err(hint(format!("invalid_input: the input has no `{name}`, which the workflow reads"))),
            None => Ok(to_json(&input)),
        }
    }

    /// What `--input` and `--set` give.
    fn given(&self, program: &Program) -> Result<Value> {
        let input = self.input.as_deref().map_or(Ok(data::record([])), |path| self.read_input(path))?;
        if self.set.is_empty() && self.each.is_none() {
            return Ok(input);
        }
        let not_object =
            || format!("with --set or --each, --input must be an object of fields, not {}", data::kind(&input));
        let mut fields = data::as_object(&input).with_context(not_object)?.clone();
        for (name, text) in &self.set {
            match program.read_setting(name, text)? {
                Some(value) => fields.insert(name.as_str().into(), value),
                None => fields.shift_remove(name.as_str()),
            };
        }
        Ok(data::object(fields))
    }

    fn read_input(&self, path: &Path) -> Result<Value> {
        let format = self.input_format(path);
        let source = self.source(path, format);
        let too_large =
            || anyhow!("too_large: {} is over the limit of {} MiB; use --each", source.name(), ROW_BYTES >> 20);
        let mut memory = 0;
        let mut expect_room = |json: &str| {
            static ROOM: LazyLock<usize> = LazyLock::new(|| memory::available() / 3);
            memory += data::memory_to_parse(json);
            let too_much = || format!("too_large: {} needs more memory than there is here; use --each", source.name());
            (memory < 16 * MIB || memory < *ROOM).then_some(()).with_context(too_much)
        };
        if format == Format::Json {
            let text = source.document()?;
            anyhow::ensure!(text.len() <= ROW_BYTES, too_large());
            expect_room(&text)?;
            let parsed = data::parse(&text)
                .map_err(|error| anyhow!("{} is not JSON ({error}); for a table, give its --format", source.name()))?;
            return Ok(data::within(parsed, usize::MAX)?);
        }
        let mut rows = Vec::new();
        let mut bytes = 0;
        let mut problems = Problems::default();
        let wanted = Wanted { reads_all: true, ..Wanted::default() };
        source.open(&wanted)?.read(&mut |Row(line, json, problem)| {
            bytes += json.get().len();
            expect_room(json.get())?;
            problems.extend(problem);
            rows.push(data::parse_stored(json.get()).with_context(|| format!("line {line}"))?);
            if bytes > ROW_BYTES { Err(too_large()) } else { Ok(ControlFlow::Continue(())) }
        })?;
        problems.refuse(&source, rows.len(), "correct them")?;
        Ok(data::list(rows))
    }
}
