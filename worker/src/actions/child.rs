//! Child processes that cannot outlive their slot: each leads a process group, which is killed when its item ends or
//! when the worker dies, even by SIGKILL.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

/// Tracks groups by the `+ID` and `-ID` lines that it reads, and kills those that remain when its input closes. Only
/// another process can do that after a SIGKILL, and `PR_SET_PDEATHSIG` would miss grandchildren.
const REAPER: &str = r#"trap '' INT TERM HUP
groups=' '
while read -r line; do
  case $line in
    +*) groups="$groups${line#+} " ;;
    -*) case $groups in *" ${line#-} "*) groups="${groups%%" ${line#-} "*} ${groups#*" ${line#-} "}" ;; esac ;;
  esac
done
for group in $groups; do kill -s KILL -- "-$group"; done"#;

static REAPER_PROCESS: Mutex<Option<std::process::Child>> = Mutex::new(None);

/// A child, and whatever it starts.
pub struct Group {
    pub leader: Child,
    id: Option<Pid>,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // The reaper is started first, to keep short the moment in which a child is unknown to it.
        tell_reaper("")?;
        let leader = command.process_group(0).spawn()?;
        let group = Self { id: leader.id().and_then(|id| Pid::from_raw(id as i32)), leader };
        group.id.map_or(Ok(()), |id| tell_reaper(&format!("+{}\n", id.as_raw_nonzero())))?;
        Ok(group)
    }

    pub fn kill(&mut self) {
        if let Some(id) = self.id.take() {
            let _already_gone = kill_process_group(id, Signal::KILL);
            let _reaper_lives = tell_reaper(&format!("-{}\n", id.as_raw_nonzero()));
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

fn tell_reaper(line: &str) -> io::Result<()> {
    let mut reaper = REAPER_PROCESS.lock();
    let write = |reaper: &mut std::process::Child| {
        reaper.stdin.as_mut().map_or(Ok(()), |input| input.write_all(line.as_bytes()))
    };
    if reaper.as_mut().is_some_and(|reaper| write(reaper).is_ok()) {
        return Ok(());
    }
    let mut command = std::process::Command::new("/bin/sh");
    command.args(["-c", REAPER, "fanfold-reaper"]).env_clear().current_dir("/").process_group(0);
    write(reaper.insert(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
}
