//! Stands in for a network.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// Starts a relay to a loopback port that holds everything for half a millisecond each way. Returns its own port.
pub fn delayed(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                let (sender, chunks) = std::sync::mpsc::channel();
                std::thread::spawn(move || {
                    let mut buffer = vec![0; 1 << 18];
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        let _still_open =
                            sender.send((Instant::now() + Duration::from_micros(500), buffer[..length].to_vec()));
                    }
                });
                std::thread::spawn(move || {
                    to.set_nodelay(true)?;
                    for (due, chunk) in chunks {
                        std::thread::sleep(due - Instant::now());
                        to.write_all(&chunk)?;
                    }
                    to.shutdown(std::net::Shutdown::Both)
                });
            }
        }
    });
    own
}
