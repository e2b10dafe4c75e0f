//! Where a result goes. A file appears under its name only once it is whole.

use std::fs::{self, File, Permissions};
use std::io::{Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fanfold_common::run::Batch;
use serde_json::value::RawValue;

use crate::table::Format;
use crate::table::write::{Content, Writer, check_xlsx_fit, writer};

/// Without a path, or with `-`, it is standard output.
#[derive(Default)]
pub struct Destination {
    pub path: Option<PathBuf>,
    /// Whether a result that is text is written as a JSON string.
    pub always_json: bool,
}

pub struct Output {
    format: Format,
    always_json: bool,
    /// The draft and its final name. Without one, the result goes to standard output. The draft has no name of its
    /// own, so that a killed command leaves nothing behind.
    file: Option<(File, PathBuf)>,
}

impl Output {
    /// Fails now, rather than after the work is paid for, if the result could not be written.
    pub fn prepare(Destination { path, always_json }: Destination, is_batch: bool, inputs: &[PathBuf]) -> Result<Self> {
        let Some(path) = path.as_deref().filter(|path| *path != Path::new("-")) else {
            return Ok(Self { format: Format::Jsonl, always_json, file: None });
        };
        let format = match (Format::of(path), is_batch) {
            (None | Some(Format::Lines), true) => {
                bail!(
                    "cannot tell the format of {}; end its name in .csv, .tsv, .jsonl, .json or .xlsx",
                    path.display()
                )
            }
            (Some(Format::Csv | Format::Tsv | Format::Xlsx), false) => {
                bail!("only a batch makes a table; add --each, or write .json")
            }
            (format, _) => format.unwrap_or(Format::Lines),
        };
        protect(path, inputs)?;
        let existing = fs::metadata(path).ok();
        anyhow::ensure!(
            existing.as_ref().is_none_or(|file| file.is_file()),
            "{} is not a regular file; give -o a file's name",
            path.display()
        );
        let draft = tempfile::tempfile_in(resolved(path)?.with_file_name(""));
        let draft = draft
            .map_err(|error| anyhow::anyhow!("cannot write {}: {}; check its folder", path.display(), error.kind()))?;
        Ok(Self { format, always_json: always_json || format != Format::Lines, file: Some((draft, path.into())) })
    }

    pub fn check_size(&self, batch: Option<&Batch>, rows: usize) -> Result<()> {
        batch.filter(|_| self.format == Format::Xlsx).map_or(Ok(()), |batch| check_xlsx_fit(batch, rows))
    }

    pub fn is_standard_output(&self) -> bool {
        self.file.is_none()
    }

    pub fn name(&self) -> Option<&Path> {
        self.file.as_ref().map(|(_, path)| &**path)
    }

    fn stream(&self) -> Result<Box<dyn Write + Send>> {
        Ok(match &self.file {
            Some((draft, _)) => Box::new(draft.try_clone()?),
            None => Box::new(std::io::stdout()),
        })
    }

    /// Discards any earlier draft.
    pub fn table(&self, batch: &Batch, content: Content) -> Result<Box<dyn Writer>> {
        if let Some(mut draft) = self.file.as_ref().map(|(draft, _)| draft) {
            draft.set_len(0)?;
            draft.rewind()?;
        }
        writer(self.format, batch, content, self.stream()?)
    }

    pub fn write_value(&self, value: &RawValue) -> Result<()> {
        let text = serde_json::from_str::<String>(value.get()).ok().filter(|_| !self.always_json);
        Ok(writeln!(self.stream()?, "{}", text.as_deref().unwrap_or(value.get()))?)
    }

    pub fn publish(self) -> Result<()> {
        let Some((mut draft, path)) = self.file else { return Ok(()) };
        let path = resolved(&path)?;
        let permissions = fs::metadata(&path).map_or(Permissions::from_mode(0o666), |file| file.permissions());
        let mut whole = tempfile::Builder::new()
            .prefix(".fanfold-")
            .permissions(permissions)
            .tempfile_in(path.with_file_name(""))?;
        draft.rewind()?;
        std::io::copy(&mut draft, whole.as_file_mut())?;
        whole.as_file().sync_all()?;
        whole.persist(&path).with_context(|| format!("cannot write {}", path.display())).map(drop)
    }
}

/// A link is written through, and not replaced.
fn resolved(path: &Path) -> std::io::Result<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path))
}

/// Refuses to write over one of the run's inputs, under any of its names.
pub fn protect(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    let identity =
        |path: &Path| fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
    if identity(path).is_some_and(|target| inputs.iter().any(|input| identity(input) == Some(target))) {
        bail!("{} is an input of this run, and would be replaced; choose another name", path.display());
    }
    Ok(())
}
