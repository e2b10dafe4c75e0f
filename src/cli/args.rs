use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use encoding_rs::Encoding;
use fanfold_common::ids::RunId;
use fanfold_common::money::Money;
use fanfold_common::run::DecimalMark;
use fanfold_service::input::{BadRows, Input};
use fanfold_service::output::Destination;
use fanfold_service::table::Format;
use fanfold_service::table::read::{Quotes, Spaces};
use strum::VariantNames;

const EXAMPLES: &str = "\
Examples:
  fanfold run answer.yaml --set question='Can I export my data?'
  fanfold run enrich.yaml --each tickets.csv --dry-run
  fanfold run enrich.yaml --each tickets.csv --sample 20 --id trial
  fanfold run enrich.yaml --each tickets.csv --reuse trial --budget 5 --id full -o enriched.csv
  fanfold resume full -o enriched.csv

Exit status: 0 succeeded, 1 failed or cancelled, 2 bad usage or input, 3 paused, 4 partial, 130 interrupted.";

/// Fans a plan out under a global cap, and merges its results in order.
#[derive(Parser)]
#[command(name = "fanfold", version, after_help = EXAMPLES)]
pub struct Cli {
    /// The settings [default: fanfold.toml, if there is one]
    #[arg(long, global = true, env = "FANFOLD_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a workflow and print its result
    #[command(after_help = EXAMPLES)]
    Run(Box<RunArgs>),
    /// Run what has not succeeded, then finish as `run` does
    Resume(ResumeArgs),
    /// Print a run's result again, waiting for it if need be
    Result(ResultArgs),
    /// Show a run's progress, and why it is waiting
    Status {
        id: RunId,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show each item under a path: its input line, its rendered action and its attempts
    Show {
        id: RunId,
        /// Such as `answers[1]` or, in a batch, `[17]` [default: every item]
        path: Option<String>,
    },
    /// Follow a run's progress until it stops
    Watch {
        id: RunId,
        /// Write the run's events to this file, as JSON lines
        #[arg(long, value_name = "FILE")]
        events: Option<PathBuf>,
    },
    /// List the runs, oldest first
    Runs {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Start nothing more of a run
    Pause { id: RunId },
    /// Start nothing more of a run, and stop what is running
    Cancel { id: RunId },
    /// Cancel a run and erase all of its data
    Delete { id: RunId },
    /// Report every mistake in a workflow, without running it
    Check { workflow: PathBuf },
    /// Print a workflow's steps as a Mermaid chart
    Graph { workflow: PathBuf },
    /// Print the JSON Schema of workflow files, for editors
    Schema,
    /// Admit and publish the fleet's items, or stand by to
    Orchestrator(ListenArgs),
    /// Run the fleet's items
    Worker(WorkerArgs),
    /// Show the fleet's cap, or change it live
    Limit {
        /// The new cap. It outlasts restarts, and overrides `concurrency`
        cap: Option<NonZeroU32>,
        /// Go back to `concurrency`
        #[arg(long, conflicts_with = "cap")]
        reset: bool,
    },
    /// Check the settings, the servers, the workers and the providers
    Doctor,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct RunArgs {
    /// A YAML or JSON workflow file
    pub workflow: PathBuf,
    #[command(flatten, next_help_heading = "Input")]
    pub input: InputArgs,
    #[command(flatten, next_help_heading = "Output")]
    pub output: OutputArgs,
    #[command(flatten, next_help_heading = "Running")]
    pub running: RunningArgs,
    /// Name the run. The same name with the same workflow and input joins that run, and repeats nothing
    #[arg(long, value_name = "NAME")]
    pub id: Option<RunId>,
    /// Take that run's result for every item whose rendered action is unchanged, at any row
    #[arg(long, value_name = "ID")]
    pub reuse: Option<RunId>,
    /// Ask again what kept runs have already answered
    #[arg(long)]
    pub fresh: bool,
    /// Print the first requests and the estimated counts, cost and time, calling nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct InputArgs {
    /// The input, as JSON or as a table that becomes a list of rows; `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// One field of the input
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// Run the workflow once for each row of this table; `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub each: Option<PathBuf>,
    /// The table's format [default: by its extension]
    #[arg(long, value_parser = word::<Format>())]
    pub format: Option<Format>,
    /// What separates a CSV file's columns, where that is unclear
    #[arg(long, value_name = "CHAR", value_parser = delimiter)]
    pub delimiter: Option<u8>,
    /// How a CSV or TSV file quotes its cells [default: double, or none for TSV that cannot be quoted]
    #[arg(long, value_name = "HOW", value_parser = word::<Quotes>())]
    pub quotes: Option<Quotes>,
    /// What spaces after a separator are [default: skip if the header and most cells have them]
    #[arg(long, value_name = "HOW", value_parser = word::<Spaces>())]
    pub spaces: Option<Spaces>,
    /// The decimal mark of declared numbers that a table holds as text: `point` or `comma`
    #[arg(long, value_name = "MARK", value_parser = decimal_mark)]
    pub decimal: Option<DecimalMark>,
    /// For rows that are malformed or do not fit `input`: run nothing, or run the others and let each of these fail
    #[arg(long, value_name = "HOW", value_parser = word::<BadRows>(), default_value = "refuse", requires = "each")]
    pub bad_rows: BadRows,
    /// The table's encoding, such as windows-1252 [default: UTF-8, or by its byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The sheet to read, in a workbook with several tables
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,
    /// Only the first N rows
    #[arg(long, value_name = "N", requires = "each")]
    pub limit: Option<NonZeroUsize>,
    /// Only N rows, drawn with a fixed seed
    #[arg(long, value_name = "N", requires = "each", conflicts_with = "limit")]
    pub sample: Option<NonZeroUsize>,
}

impl From<InputArgs> for Input {
    fn from(args: InputArgs) -> Self {
        Self {
            input: args.input,
            set: args.set,
            each: args.each,
            format: args.format,
            delimiter: args.delimiter,
            quotes: args.quotes,
            spaces: args.spaces,
            decimal: args.decimal,
            bad_rows: args.bad_rows,
            encoding: args.encoding,
            sheet: args.sheet,
            limit: args.limit,
            sample: args.sample,
        }
    }
}

impl From<OutputArgs> for Destination {
    fn from(args: OutputArgs) -> Self {
        Self { path: args.output, always_json: args.json }
    }
}

#[derive(Args, Default)]
pub struct OutputArgs {
    /// Write the result to this file; a batch goes by its extension: .csv, .tsv, .jsonl, .json or .xlsx
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print a text result as JSON too
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunningArgs {
    /// At most N items of this run at once; in local mode, the cap [default: `concurrency`, or else found for each provider]
    #[arg(short, long, alias = "concurrency", value_name = "N")]
    pub jobs: Option<NonZeroU32>,
    /// The most that the run may spend on models, resumes included; it then pauses
    #[arg(long, value_name = "USD")]
    pub budget: Option<Money>,
    /// Runs of higher priority get free slots first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// Write the run's events to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,
    /// Print the run's id and return, leaving it to the fleet
    #[arg(long, conflicts_with_all = ["output", "events"])]
    pub detach: bool,
}

#[derive(Args)]
pub struct ResumeArgs {
    pub id: RunId,
    /// Also run again what fell back
    #[arg(long)]
    pub fallbacks: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub running: RunningArgs,
}

#[derive(Args)]
pub struct ResultArgs {
    pub id: RunId,
    /// The rows of a batch that have finished so far
    #[arg(long)]
    pub partial: bool,
    /// The rows of a batch in which something failed, as valid input
    #[arg(long)]
    pub failed: bool,
    /// The rows of a batch in which something took its `fallback`, as valid input
    #[arg(long)]
    pub fell_back: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct ListenArgs {
    /// Serve /metrics, /healthz, /readyz and an orchestrator's API and page here, such as 127.0.0.1:9400
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct WorkerArgs {
    /// How many items to run at once, for each queue [default: 1,024 for a provider, the number of cores for commands, else 64]
    #[arg(long, value_name = "N")]
    pub slots: Option<NonZeroU16>,
    /// Run `exec` steps. Whoever can submit a run can then run any command as this user
    #[arg(long)]
    pub allow_exec: bool,
    #[command(flatten)]
    pub listen: ListenArgs,
}

/// Reads one of the words that name an enum's variants, and lists them in the help.
fn word<T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static>()
-> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::VARIANTS).try_map(|word| word.parse::<T>())
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, or `tab`"),
    }
}

fn decimal_mark(text: &str) -> Result<DecimalMark, &'static str> {
    match text {
        "point" | "." => Ok(DecimalMark::Point),
        "comma" | "," => Ok(DecimalMark::Comma),
        _ => Err("give `point` or `comma`"),
    }
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    known(label).or_else(|| known(&label.replace('-', ""))).ok_or("try utf-8, utf-16le, windows-1252 or shift_jis")
}
