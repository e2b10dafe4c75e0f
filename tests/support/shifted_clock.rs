//! A library for `LD_PRELOAD` that shifts `gettimeofday`, from which Redis takes its time. The shift, in seconds, is the
//! target of the symbolic link that `CLOCK_SHIFT` names. libfaketime does not work beside Redis's allocator.

use std::ffi::{c_char, c_int, c_void};
use std::time::SystemTime;

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn readlink(path: *const c_char, target: *mut u8, most: usize) -> isize;
}

/// It allocates nothing, since an allocator may ask the time.
fn shift() -> Option<i64> {
    let mut target = [0; 32];
    // SAFETY: the name ends in a NUL, as does the variable's value, and the buffer's own length is given.
    let length = unsafe { readlink(getenv(c"CLOCK_SHIFT".as_ptr()), target.as_mut_ptr(), target.len()) };
    str::from_utf8(&target[..length.try_into().ok()?]).ok()?.parse().ok()
}

#[unsafe(no_mangle)]
extern "C" fn gettimeofday(time: Option<&mut [i64; 2]>, _zone: *mut c_void) -> c_int {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    if let Some(time) = time {
        *time = [now.as_secs() as i64 + shift().unwrap_or(0), now.subsec_micros().into()];
    }
    0
}
