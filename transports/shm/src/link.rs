//! Connections between the processes of a job. They carry the segment's descriptor, and then only tell of death.
//!
//! The sockets are abstract, so they leave nothing in the file system. Anyone can connect to one, so both ends check
//! that the other is the same user, and the caller must know a secret.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Changes whenever the segment's layout, the frames or these messages do.
pub(crate) const PROTOCOL: u32 = 5;
/// Enough for a CPU for each of the most ranks, at 8 bytes each.
const LONGEST_MESSAGE: usize = 16 << 10;
/// How many callers that have said nothing are kept beyond those expected. The oldest makes way.
const SILENT_CALLERS: usize = 64;

/// Where a [`Listener`] is, and the secret that it asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub name: u128,
    pub secret: u128,
}

impl Address {
    fn socket(&self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("rankwire-{:032x}", self.name).as_bytes())?)
    }
}

/// A caller's first message. It is the same in every version.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    secret: u128,
    pub protocol: u32,
    /// The caller's rank, or the number of its process.
    pub index: usize,
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // A request this short is never cut short.
    retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(bytes))
}

pub(crate) struct Listener {
    socket: OwnedFd,
    pub address: Address,
    /// Callers whose hello has not come.
    callers: Vec<Link>,
}

impl Listener {
    pub fn new() -> io::Result<Listener> {
        let (socket, address) = (socket(SocketFlags::NONBLOCK)?, Address { name: random()?, secret: random()? });
        net::bind(&socket, &address.socket()?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Listener { socket, address, callers: Vec::new() })
    }

    /// The callers that have given the secret since the last call, of `expected` in all. It never blocks.
    pub fn greet(&mut self, expected: usize) -> io::Result<Vec<(Link, Hello)>> {
        match net::accept_with(&self.socket, SocketFlags::CLOEXEC) {
            Ok(socket) => self.callers.extend(Link::new(socket)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => return Err(error.into()),
        }
        let mut greeted = Vec::new();
        for link in std::mem::take(&mut self.callers) {
            match link.receive::<Hello>(Some(Instant::now())) {
                Ok((hello, _)) if hello.secret == self.address.secret => greeted.push((link, hello)),
                Err(error) if error.kind() == io::ErrorKind::TimedOut => self.callers.push(link),
                _ => {}
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(expected + SILENT_CALLERS));
        Ok(greeted)
    }

    /// Waits until there may be a caller to greet, or until `deadline`. Fails if there is none, and the process with
    /// this id has exited.
    pub fn wait_for_caller(&self, process_id: u32, deadline: Option<Instant>) -> io::Result<()> {
        let process = Pid::from_raw(process_id as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let has_exited = matches!(process, Some(Err(Errno::SRCH)))
            || wait([].into_iter(), Some(self), process.and_then(Result::ok).as_ref().map(AsFd::as_fd), deadline).0;
        match has_exited && !readable(self.descriptors(), Some(Instant::now())).contains(&true) {
            true => Err(io::Error::other("it has exited")),
            false => Ok(()),
        }
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(|link| link.socket.as_fd()).chain([self.socket.as_fd()])
    }
}

/// A connection to another process of this user.
pub(crate) struct Link {
    socket: OwnedFd,
    /// `None` if it is outside our PID namespace.
    pub pid: Option<Pid>,
    /// A forked child keeps the socket open after its parent has died. This tells anyway, on kernels that have it.
    process: Option<OwnedFd>,
}

impl Link {
    fn new(socket: OwnedFd) -> io::Result<Link> {
        // rustix's call has no room for the zero that stands for a process which we cannot see.
        let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
        if peer.uid() != geteuid().as_raw() {
            return Err(io::Error::other("it belongs to another user"));
        }
        let pid = Pid::from_raw(peer.pid());
        Ok(Link { socket, pid, process: pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) })
    }

    pub fn connect(address: &Address) -> io::Result<Link> {
        let (socket, name) = (socket(SocketFlags::empty())?, address.socket()?);
        retry_on_intr(|| net::connect(&socket, &name))?;
        Link::new(socket)
    }

    /// Connects, and says hello.
    pub fn call(address: &Address, index: usize) -> io::Result<Link> {
        let link = Link::connect(address)?;
        link.send(&Hello { secret: address.secret, protocol: PROTOCOL, index }, None)?;
        Ok(link)
    }

    pub fn send(&self, message: &impl Serialize, file: Option<&OwnedFd>) -> io::Result<()> {
        let bytes = postcard::to_vec(message).map_err(io::Error::other)?;
        let files: Vec<_> = file.iter().map(|file| file.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        retry_on_intr(|| net::sendmsg(&self.socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self, deadline: Option<Instant>) -> io::Result<(T, Option<OwnedFd>)> {
        if !readable([self.socket.as_fd()], deadline)[0] {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let (mut bytes, mut space) = ([0; LONGEST_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let (mut control, flags) =
            (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT);
        let len = net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?.bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        if len == 0 {
            return Err(io::Error::other("it hung up"));
        }
        Ok((postcard::from_bytes(&bytes[..len]).map_err(io::Error::other)?, file))
    }

    /// After the greeting nothing is sent, so either becoming readable means that the process is gone.
    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.process.iter().chain([&self.socket]).map(AsFd::as_fd)
    }
}

/// Waits until one of `files` can be read or has hung up, or until `deadline`, and says which can.
fn readable<'a>(files: impl IntoIterator<Item = BorrowedFd<'a>>, deadline: Option<Instant>) -> Vec<bool> {
    let mut files: Vec<_> = files.into_iter().map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
    loop {
        let left = deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
        match poll(&mut files, left.as_ref()) {
            Ok(_) => return files.iter().map(|file| !file.revents().is_empty()).collect(),
            Err(Errno::INTR) => {}
            // The kernel is short of memory.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Waits for a link to break, a caller, `extra` or `deadline`. Returns whether `extra` can be read, and the indexes of
/// the broken links in order.
pub(crate) fn wait<'a>(
    links: impl Iterator<Item = &'a Link>,
    listener: Option<&'a Listener>,
    extra: Option<BorrowedFd<'a>>,
    deadline: Option<Instant>,
) -> (bool, Vec<usize>) {
    let (owners, mut files): (Vec<_>, Vec<_>) =
        links.enumerate().flat_map(|(index, link)| link.descriptors().map(move |file| (index, file))).unzip();
    files.extend(listener.into_iter().flat_map(Listener::descriptors).chain(extra));
    let ready = readable(files, deadline);
    let mut broken: Vec<_> =
        owners.into_iter().zip(&ready).filter(|(_, ready)| **ready).map(|(index, _)| index).collect();
    broken.dedup();
    (extra.is_some() && ready.last() == Some(&true), broken)
}

/// A thread that waits on links. Dropping it stops the thread.
pub(crate) struct Watcher {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

/// The thread's side of a [`Watcher`].
pub(crate) struct Stop(UnixStream);

impl Watcher {
    pub fn start(name: &str, body: impl FnOnce(Stop) + Send + 'static) -> io::Result<Watcher> {
        let (stop, stopped) = UnixStream::pair()?;
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || body(Stop(stopped)))?;
        Ok(Watcher { stop, thread: Some(thread) })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Closing would not do, since a forked child may have the socket too.
        let _ = self.stop.shutdown(std::net::Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Stop {
    /// Like [`wait`]. Returns the broken links, or `None` when the thread is to stop.
    pub fn wait<'a>(
        &'a self,
        links: impl Iterator<Item = &'a Link>,
        listener: Option<&'a Listener>,
        deadline: Option<Instant>,
    ) -> Option<Vec<usize>> {
        let (stop, broken) = wait(links, listener, Some(self.0.as_fd()), deadline);
        (!stop).then_some(broken)
    }
}
