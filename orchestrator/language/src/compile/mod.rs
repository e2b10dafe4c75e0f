//! Turns forms into a [`Program`], finding every mistake that can be found without running it.

mod action;
mod group;
mod names;
mod step;

use std::io::{self, Read as _};
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use fanfold_common::FORMAT;
use fanfold_common::action::QueueName;
use fanfold_common::limits::{BUNDLE_BYTES, MIB, WORKFLOW_BYTES};
use fanfold_common::run::Bundle;
use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use self::group::GroupForm;
use self::names::Names;
use super::data::{Fields, Value};
use super::document::At;
use super::form::{FileForm, Read};
use super::input::{Declared, DeclaredField};
use super::policy::Policy;
use super::problem::{Kind, Problem, Problems, Span};
use super::program::{Features, Program, Workflow};
use super::rules::Rules;
use super::template::{Quoting, Template};
use super::{data, document};

impl Program {
    /// Reads and checks a workflow file and the files that it names.
    pub fn load(file: &Path) -> Result<Self, Problems> {
        Compiler::new(&read_file, Rules::Current).program(&file.to_string_lossy())
    }

    /// Compiles a stored workflow, which never touches the disk.
    pub fn from_bundle(bundle: &Bundle, format: u32) -> Result<Self, Problems> {
        let read = |path: &str| bundle.0.get(path).cloned().ok_or(io::ErrorKind::NotFound.into());
        let rules = if format == 1 { Rules::Format1 } else { Rules::Current };
        Compiler::new(&read, rules).program(bundle.0.keys().next().map_or("", String::as_str))
    }

    /// Compiles a workflow that names no other file.
    pub fn parse(text: &str) -> Result<Self, Problems> {
        Self::from_bundle(&Bundle([("workflow.yaml".into(), text.into())].into()), FORMAT)
    }
}

fn read_file(path: &str) -> io::Result<String> {
    let mut text = String::new();
    let file = std::fs::File::open(path)?.take(BUNDLE_BYTES as u64 + 1);
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file)
        .read_to_string(&mut text)?;
    Ok(text)
}

struct Compiler<'r> {
    read: &'r dyn Fn(&str) -> io::Result<String>,
    rules: Rules,
    bundle: Bundle,
    /// Each with its file's position in `bundle`.
    problems: Vec<(usize, Problem)>,
    /// The workflow files being compiled, outermost first.
    open_files: Vec<usize>,
    names: Names,
    depth: usize,
    steps: usize,
    gates: Vec<NonZeroU32>,
    features: Features,
    queues: IndexSet<QueueName>,
    /// The path of the step being compiled.
    label: fanfold_common::ids::Path,
    // A file is compiled once for each use, since it takes defaults from the step that uses it. These are kept.
    forms: FxHashMap<usize, Option<Rc<FileForm>>>,
    contents: FxHashMap<usize, Value>,
    templates: FxHashMap<(String, Quoting), Arc<Template>>,
}

impl<'r> Compiler<'r> {
    fn new(read: &'r dyn Fn(&str) -> io::Result<String>, rules: Rules) -> Self {
        Self {
            read,
            rules,
            bundle: Bundle::default(),
            problems: Vec::new(),
            open_files: Vec::new(),
            names: Names::default(),
            depth: 0,
            steps: 0,
            gates: Vec::new(),
            features: Features::default(),
            queues: IndexSet::new(),
            label: Default::default(),
            forms: FxHashMap::default(),
            contents: FxHashMap::default(),
            templates: FxHashMap::default(),
        }
    }

    fn program(mut self, path: &str) -> Result<Program, Problems> {
        let compiled = match self.fetch(path) {
            Ok(file) => self.workflow(file, &Policy::default()),
            Err(cause) => {
                self.bundle.0.insert(path.into(), String::new());
                self.problems.push((0, Problem::invalid(0..0, cause, "give the path of a YAML or JSON workflow file")));
                None
            }
        };
        let Some((workflow, Names { input_fields, tested_fields, .. })) = compiled.filter(|_| self.problems.is_empty())
        else {
            return Err(Problems::new(self.bundle, self.problems));
        };
        let declared_name = self.form(0).and_then(|form| form.name.get().cloned());
        let name =
            declared_name.unwrap_or_else(|| Path::new(path).file_stem().unwrap_or_default().to_string_lossy().into());
        let Self { bundle, rules, gates, features, queues, templates, .. } = self;
        let reads = templates.values().flat_map(|template| &template.reads).map(|read| read.path.clone()).collect();
        Ok(Program { name, bundle, rules, workflow, gates, features, input_fields, tested_fields, reads, queues })
    }

    fn file(&self) -> usize {
        self.open_files.last().copied().unwrap_or(0)
    }

    fn report(&mut self, problem: Problem) {
        self.problems.push((self.file(), problem));
    }

    fn invalid(&mut self, span: Span, message: impl Into<String>, remedy: impl Into<String>) {
        self.report(Problem::invalid(span, message, remedy));
    }

    /// Adds a file to the bundle, and returns its position.
    fn fetch(&mut self, path: &str) -> Result<usize, String> {
        if let Some(file) = self.bundle.0.get_index_of(path) {
            return Ok(file);
        }
        let text = (self.read)(path).map_err(|error| format!("cannot read {path}: {error}"))?;
        if self.bundle.0.values().map(String::len).sum::<usize>() + text.len() > BUNDLE_BYTES {
            return Err(format!(
                "with {path}, the workflow and its files are over the limit of {} MiB",
                BUNDLE_BYTES / MIB
            ));
        }
        Ok(self.bundle.0.insert_full(path.into(), text).0)
    }

    fn fetch_beside(&mut self, relative: &At<Arc<str>>) -> Option<usize> {
        let (this_file, _) = self.bundle.0.get_index(self.file())?;
        let wanted = tidy(&Path::new(this_file).with_file_name(&*relative.value));
        let is_entry = self.bundle.0.keys().next().is_some_and(|entry| tidy(Path::new(entry)) == wanted);
        let fetched = if is_entry { Ok(0) } else { self.fetch(&wanted.to_string_lossy()) };
        fetched.map_err(|cause| self.invalid(relative.span.clone(), cause, "give a path relative to this file")).ok()
    }

    fn form(&mut self, file: usize) -> Option<Rc<FileForm>> {
        let text = &self.bundle.0[file];
        let mut problems = Vec::new();
        let form = self.forms.entry(file).or_insert_with(|| {
            if text.len() > WORKFLOW_BYTES {
                let message = format!("this file is over the limit of {} MiB for a workflow", WORKFLOW_BYTES / MIB);
                problems.push(Problem::invalid(0..0, message, "move large data to `files` or the input"));
                return None;
            }
            let document = document::parse(text).map_err(|problem| problems.push(problem)).ok()?;
            FileForm::read("workflow", &document, &mut problems).map(Rc::new)
        });
        self.problems.extend(problems.into_iter().map(|problem| (file, problem)));
        form.clone()
    }

    /// Compiles the file that a `workflow` step names.
    fn subworkflow(&mut self, relative: &At<Arc<str>>, policy: &Policy) -> Option<Workflow> {
        let file = self.fetch_beside(relative)?;
        if let Some(first) = self.open_files.iter().position(|open| *open == file) {
            let ring = self.open_files[first..].iter().chain([&file]).filter_map(|file| self.bundle.0.get_index(*file));
            let message =
                format!("a workflow uses itself: {}", Vec::from_iter(ring.map(|(path, _)| &**path)).join(" → "));
            self.report(Problem::new(
                Kind::Cycle,
                relative.span.clone(),
                message,
                "a workflow cannot recurse; use `for_each`",
            ));
            return None;
        }
        self.workflow(file, policy).map(|(workflow, _)| workflow)
    }

    fn workflow(&mut self, file: usize, policy: &Policy) -> Option<(Workflow, Names)> {
        let form = self.form(file)?;
        self.open_files.push(file);
        let input = self.declared_input(&form);
        let files = self.files(&form);
        let outer = std::mem::replace(&mut self.names, Names::of_file(&form, input.as_ref()));
        let FileForm { steps, output, reducers, on_error, max_failures, .. } = &*form;
        let tolerance = self.tolerance(on_error, max_failures);
        let group = self.group(GroupForm { steps, output, reducers, tolerance }, policy);
        let names = std::mem::replace(&mut self.names, outer);
        self.open_files.pop();
        Some((Workflow { input, files: files.into(), group: group? }, names))
    }

    fn declared_input(&mut self, form: &FileForm) -> Option<Declared> {
        let mut declared = Declared::default();
        for (name, schema) in &form.input.get()?.0 {
            let Some(At { value: schema, span }) = schema else { continue };
            match DeclaredField::new(schema, self.rules) {
                Ok(field) => drop(declared.0.insert(name.value.clone(), field)),
                Err(cause) => {
                    let message = format!("the schema of `{}` is invalid: {cause}", name.value);
                    let remedy = "give each field its own JSON Schema, as in `input: {text: {type: string}}`; a `default` makes it optional";
                    self.invalid(span.clone(), message, remedy);
                }
            }
        }
        Some(declared)
    }

    fn files(&mut self, form: &FileForm) -> Fields {
        let mut files = Fields::new();
        for (name, path) in form.files.get().into_iter().flat_map(|files| &files.0) {
            self.expect_free_name(name);
            if let Some(content) = path.as_ref().and_then(|path| self.content(path)) {
                files.insert(name.value.clone(), content);
            }
        }
        files
    }

    fn content(&mut self, path: &At<Arc<str>>) -> Option<Value> {
        let file = self.fetch_beside(path)?;
        if let Some(content) = self.contents.get(&file) {
            return Some(content.clone());
        }
        let text = &self.bundle.0[file];
        let content = match Path::new(&path.value.to_lowercase()).extension().and_then(|extension| extension.to_str()) {
            Some("json") => data::parse(text).map_err(|error| {
                let message = format!("{} is not valid JSON: {error}", path.value);
                (
                    self.file(),
                    Problem::invalid(path.span.clone(), message, "correct it, or rename it to read it as text"),
                )
            }),
            Some("yaml" | "yml") => document::parse_value(text).map_err(|problem| (file, problem)),
            _ => Ok(Value::from(text.as_str())),
        };
        let content = content.map_err(|problem| self.problems.push(problem)).ok()?;
        Some(self.contents.entry(file).or_insert(content).clone())
    }
}

/// Resolves `.` and `..` by the text alone, because a stored workflow has no disk to ask.
fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if tidied.file_name().is_some() => drop(tidied.pop()),
            other => tidied.push(other),
        }
    }
    tidied
}
