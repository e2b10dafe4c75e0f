//! A TCP relay to a loopback port, which can be slow, go silent or drop its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct Wires {
    is_silent: Mutex<bool>,
    /// How long each byte takes.
    pace: Mutex<Duration>,
    changed: Condvar,
    sockets: Mutex<Vec<TcpStream>>,
}

#[derive(Clone)]
pub struct Relay {
    pub port: u16,
    wires: Arc<Wires>,
}

impl Relay {
    pub fn to(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), wires: Arc::default() };
        let wires = relay.wires.clone();
        std::thread::spawn(move || {
            for (client, server) in listener
                .incoming()
                .flatten()
                .filter_map(|client| Some((client, TcpStream::connect(("127.0.0.1", port)).ok()?)))
            {
                for (from, to) in [(&client, &server), (&server, &client)] {
                    to.set_nodelay(true).unwrap();
                    wires.sockets.lock().push(to.try_clone().unwrap());
                    let (from, to, wires) = (from.try_clone().unwrap(), to.try_clone().unwrap(), wires.clone());
                    std::thread::spawn(move || pump(from, to, &wires));
                }
            }
        });
        relay
    }

    /// What is sent meanwhile arrives late.
    pub fn set_silent(&self, is_silent: bool) {
        *self.wires.is_silent.lock() = is_silent;
        self.wires.changed.notify_all();
    }

    pub fn set_megabits(&self, per_second: u32) {
        *self.wires.pace.lock() = Duration::from_micros(8) / per_second;
    }

    /// New connections still work.
    pub fn cut(&self) {
        self.wires.sockets.lock().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream, wires: &Wires) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        wires.changed.wait_while(&mut wires.is_silent.lock(), |is_silent| *is_silent);
        let pace = *wires.pace.lock();
        std::thread::sleep(pace * length as u32);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _already_closed = to.shutdown(Shutdown::Write);
}
