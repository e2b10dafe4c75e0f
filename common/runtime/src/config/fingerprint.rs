//! Fingerprints of what a worker calls, so that `--reuse` takes no answer from something else of the same name.

use std::fs::File;
use std::path::{Path, PathBuf};

use fanfold_common::encode;
use fanfold_common::ids::Fingerprint;
use indexmap::IndexMap;

use super::{Address, Handler, Setting};

/// A larger file, such as a model's weights, is known by its size and its time, since reading it would delay a start.
const LARGEST_READ: u64 = 32 << 20;

/// A handler's variables have any names, so a short value such as that of `SORT_KEY` is taken for a setting.
const SHORTEST_CREDENTIAL: usize = 16;

type Settings = IndexMap<String, Setting>;

/// Credentials are left out, because a new key gets the same answers.
pub fn of_server(base_url: &Address, headers: &Settings, query: &Settings) -> Fingerprint {
    let url = base_url.expose();
    let own_query = Vec::from_iter(url.query_pairs().filter(|(name, _)| !names_a_credential(name)));
    let address = (base_url.to_string(), url.path().trim_end_matches('/'), own_query);
    blake3::hash(&encode(&(address, written(headers, 0), written(query, 0)))).into()
}

/// Follows the command, and the files that it names as they are now.
pub fn of_handler(Handler { command, env, .. }: &Handler) -> Fingerprint {
    let mut hash = blake3::Hasher::new();
    hash.update(&encode(&(command, written(env, SHORTEST_CREDENTIAL))));
    for path in named_files(command) {
        let _unreadable_file_counts_by_its_name = add_file(&mut hash, &path);
    }
    hash.finalize().into()
}

/// Narrower than what is hidden from output: a setting such as `MAX_TOKENS` does change the answers.
fn names_a_credential(name: &str) -> bool {
    ["auth", "authorization", "key", "password", "secret", "token"].iter().any(|end| name.to_lowercase().ends_with(end))
}

fn written(settings: &Settings, shortest_credential: usize) -> Vec<(&String, &String)> {
    let mut written = Vec::from_iter(settings.iter().filter_map(|(name, setting)| match setting {
        Setting::Text(text) if !names_a_credential(name) || text.len() < shortest_credential => Some((name, text)),
        _ => None,
    }));
    written.sort();
    written
}

/// A file may be a word, a part of one as in `--rules=a.json` or `sh -c "python a.py"`, a module after `-m`, or
/// the entry point of a folder.
fn named_files(command: &[String]) -> Vec<PathBuf> {
    let parts = command.iter().flat_map(|word| word.split([' ', '=', ';', '"', '\'']).chain([word.as_str()]));
    let modules = command.windows(2).filter(|pair| pair[0] == "-m").map(|pair| pair[1].replace('.', "/"));
    let modules = modules.flat_map(|module| [format!("{module}.py"), format!("{module}/__main__.py")]);
    let entries = command.iter().flat_map(|folder| ["__main__.py", "index.js"].map(|it| Path::new(folder).join(it)));
    let mut files = Vec::from_iter(parts.map(PathBuf::from).chain(modules.map(PathBuf::from)).chain(entries));
    files.retain(|path| path.is_file());
    files.dedup();
    if files.is_empty() {
        // With no script to run, the program is the handler itself.
        let folders = std::env::var_os("PATH").unwrap_or_default();
        let on_path = |program| std::env::split_paths(&folders).map(|it| it.join(program)).find(|it| it.is_file());
        files.extend(command.first().and_then(on_path));
    }
    files
}

fn add_file(hash: &mut blake3::Hasher, path: &Path) -> std::io::Result<()> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    hash.update(&metadata.len().to_le_bytes());
    if metadata.len() > LARGEST_READ {
        hash.update(&encode(&metadata.modified()?));
        return Ok(());
    }
    hash.update_reader(file).map(drop)
}
