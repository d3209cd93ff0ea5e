//! Forwards every Ethernet frame between two devices, and searches the frames for a known payload.
//!
//! It works below TCP, so it needs nothing from a transport, and a frame that it misses is sent again.

use std::ffi::CStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// What the `known-payload` program sends, many times over.
pub const KNOWN_PAYLOAD: &[u8; 32] = b"a payload that the relay knows..";
/// The least that it sends in all.
pub const MIN_RELAYED_LEN: usize = 1 << 20;

/// The lines of [`Relay::get_report`].
pub const PAYLOAD_SEEN: &str = "the relay saw the payload";
pub const PAYLOAD_NOT_SEEN: &str = "the relay forwarded the traffic, and never saw the payload";

/// The socket option that keeps a frame's checksum and segmentation offloads with it.
const PACKET_VNET_HDR: libc::c_int = 15;

#[derive(Default)]
pub struct Relay {
    forwarded_len: AtomicUsize,
    has_seen_payload: AtomicBool,
}

fn open_packet_socket(device: &CStr) -> File {
    let (protocol, enabled) = ((libc::ETH_P_ALL as u16).to_be(), 1 as libc::c_int);
    // SAFETY: the descriptor is new and checked, zeros are a valid address, and each pointer comes with its length.
    unsafe {
        let descriptor = libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0);
        assert!(descriptor >= 0, "cannot open a packet socket: {}", std::io::Error::last_os_error());
        let socket = File::from_raw_fd(descriptor);
        let (option, len) = ((&raw const enabled).cast(), size_of_val(&enabled) as _);
        assert_eq!(libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, PACKET_VNET_HDR, option, len), 0);
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as _,
            sll_protocol: protocol,
            sll_ifindex: libc::if_nametoindex(device.as_ptr()) as _,
            ..std::mem::zeroed()
        };
        assert_eq!(libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _), 0);
        socket
    }
}

impl Relay {
    /// The devices must be up. Its threads last as long as this process.
    pub fn start(devices: [&CStr; 2]) -> Arc<Relay> {
        let (relay, sockets) = (Arc::new(Relay::default()), Arc::new(devices.map(open_packet_socket)));
        for index in 0..2 {
            let (relay, sockets) = (relay.clone(), sockets.clone());
            std::thread::spawn(move || relay.forward_frames(&sockets[index], &sockets[1 - index]));
        }
        relay
    }

    fn forward_frames(&self, mut from: &File, mut to: &File) {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(len) = from.read(&mut buffer) {
            let frame = &buffer[..len];
            self.forwarded_len.fetch_add(len, Relaxed);
            self.has_seen_payload.fetch_or(frame.array_windows().any(|window| window == KNOWN_PAYLOAD), Relaxed);
            // A frame that finds the device's queue full is dropped, as on any network.
            let _ = to.write(frame);
        }
    }

    pub fn get_report(&self) -> String {
        match (self.forwarded_len.load(Relaxed), self.has_seen_payload.load(Relaxed)) {
            (len @ ..MIN_RELAYED_LEN, _) => format!("the relay forwarded only {len} bytes"),
            (_, true) => PAYLOAD_SEEN.into(),
            (_, false) => PAYLOAD_NOT_SEEN.into(),
        }
    }
}
