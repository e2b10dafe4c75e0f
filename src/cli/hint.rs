//! Commands that a message suggests, as the user should type them.

use std::path::Path;

use fanfold_service::RunHandle;

pub fn command(run: &RunHandle, verb: &str, output: Option<&Path>) -> String {
    let mut words = vec!["fanfold".into(), verb.into(), run.id.as_str().into()];
    for (option, path) in [("-o", output), ("--config", run.config.file.as_deref())] {
        if let Some(path) = path {
            words.extend([option.into(), path.to_string_lossy()]);
        }
    }
    let line = shlex::try_join(words.iter().map(|word| &**word)).expect("arguments hold no NUL");
    format!("`{line}`")
}
