//! A TCP relay for one connection, which records and can alter what the caller sends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::bind_loopback;

type Alteration = fn(&mut Vec<u8>);

#[derive(Default)]
struct RelayState {
    recording: Vec<u8>,
    next_alteration: Option<Alteration>,
}

pub struct Relay {
    pub address: SocketAddr,
    state: Arc<Mutex<RelayState>>,
}

fn copy_stream(mut from: &TcpStream, mut to: &TcpStream, mut inspect: impl FnMut(&mut Vec<u8>)) {
    let mut buffer = [0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let mut bytes = buffer[..len].to_vec();
        inspect(&mut bytes);
        if to.write_all(&bytes).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

impl Relay {
    pub fn start(target: SocketAddr) -> Relay {
        let ((listener, address), state) = (bind_loopback(), Arc::new(Mutex::new(RelayState::default())));
        rustix::io::ioctl_fionbio(&listener, false).unwrap();
        let shared = state.clone();
        std::thread::spawn(move || {
            let (caller, target) = (listener.accept().unwrap().0, TcpStream::connect(target).unwrap());
            std::thread::scope(|scope| {
                scope.spawn(|| copy_stream(&target, &caller, |_| {}));
                copy_stream(&caller, &target, |bytes| {
                    let mut state = shared.lock().unwrap();
                    state.recording.extend_from_slice(bytes);
                    state.next_alteration.take().into_iter().for_each(|alter| alter(bytes));
                });
            });
        });
        Relay { address, state }
    }

    /// Applies `alteration` to the next bytes from the caller.
    pub fn alter_next(&self, alteration: Alteration) {
        self.state.lock().unwrap().next_alteration = Some(alteration);
    }

    pub fn get_recording(&self) -> Vec<u8> {
        self.state.lock().unwrap().recording.clone()
    }
}
