//! Two hosts joined by a cable: this process's network namespace, and a second one.

use std::ffi::CStr;
use std::io::Read;
use std::process::{Child, Command, Stdio};

/// The first host's address.
pub const FIRST: &str = "10.77.0.1";

/// The device on both hosts that [`SecondHost::add_firewalled_link`] creates.
pub const FIREWALLED_DEVICE: &str = "firewalled";

/// The far ends of both hosts' cables, if they are joined through a relay. They are in the first host's namespace.
pub const RELAY_DEVICES: [&CStr; 2] = [c"relay0", c"relay1"];

/// The second host lasts as long as the process that holds its namespaces.
pub struct SecondHost(Child);

fn run(mut command: Command, script: &str) {
    assert!(command.args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// A script that waits until the kernel has noticed the carrier of `device`. Until then, UCX skips the device.
fn wait_for_carrier(device: &str) -> String {
    format!("until ip link show {device} | grep -q 'state UP'; do sleep 0.01; done")
}

/// Takes this host's end of the cable out, silently: whatever either side sends is dropped.
pub fn cut_the_link() {
    run(Command::new("sh"), "ip link set cable down");
}

impl SecondHost {
    /// This process must be in network and mount namespaces of its own. If the link `is_relayed`, nothing passes until
    /// the caller forwards frames between the [`RELAY_DEVICES`].
    pub fn start(is_relayed: bool) -> SecondHost {
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "--ipc", "--mount", "sh", "-c", "echo; read _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut host = SecondHost(holder.spawn().unwrap());
        host.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        // UCX lists devices from /sys, which shows those of the namespace that mounted it.
        let up = |address| {
            format!(
                "mount -t sysfs sysfs /sys; ip address add {address}/24 dev cable; ip link set lo up; ip link set cable up"
            )
        };
        let plug = |device: &str, pid| format!("ip link add name {device} type veth peer name cable netns {pid}");
        let plug_relay = |index: usize, pid| {
            let device = RELAY_DEVICES[index].to_str().unwrap();
            format!("{}; ip link set {device} arp off addrgenmode none; ip link set {device} up", plug(device, pid))
        };
        let plug = match is_relayed {
            true => format!("{}; {}", plug_relay(0, std::process::id()), plug_relay(1, host.0.id())),
            false => plug("cable", host.0.id()),
        };
        run(Command::new("sh"), &format!("{plug}; {}", up(FIRST)));
        let wait = &wait_for_carrier("cable");
        run(host.command("sh".as_ref()), &format!("{}; {wait}", up("10.77.0.2")));
        run(Command::new("sh"), wait);
        host
    }

    /// Adds a link that silently drops every packet between the hosts: each has a wrong MAC address for the other.
    pub fn add_firewalled_link(&self) {
        let (device, pid) = (FIREWALLED_DEVICE, self.0.id());
        let configure = |local, remote| {
            format!(
                "ip address add 10.78.0.{local}/24 dev {device}; ip link set {device} up
                 ip neighbour add 10.78.0.{remote} lladdr 02:00:00:00:00:01 dev {device}"
            )
        };
        let (create, wait) =
            (format!("ip link add {device} type veth peer name {device} netns {pid}"), wait_for_carrier(device));
        run(Command::new("sh"), &format!("{create}; {}", configure(1, 2)));
        run(self.command("sh".as_ref()), &format!("{}; {wait}", configure(2, 1)));
        run(Command::new("sh"), &wait);
    }

    pub fn command(&self, program: &std::ffi::OsStr) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--ipc", "--mount", "--target", &self.0.id().to_string()]).arg(program);
        command
    }
}
