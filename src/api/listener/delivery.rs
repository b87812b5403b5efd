//! Waits until the kernel has delivered the answers on connections that are already closed.
//!
//! Closing a socket does not wait for its buffer, which can hold a whole span. Kubernetes takes a pod's network away as
//! soon as its process ends, and the rest is then lost without a reset. The snapshotter notices that only by its TCP
//! keep-alive: after 15 s if something answers the first keep-alive packet, and after 150 s if nothing does.

use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Returns once clients have acknowledged all that was sent from this port.
pub async fn finished(port: u16) {
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"] {
        while tokio::fs::read_to_string(table)
            .await
            .is_ok_and(|table| table.lines().any(|socket| is_sending(socket, port)))
        {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

/// Each line of the table has a number, the two addresses, the state, and the count of unacknowledged bytes. A closing
/// FIN counts as one byte.
fn is_sending(socket: &str, port: u16) -> bool {
    let [_, local, _, _, queues, ..] = socket.split_whitespace().collect::<Vec<_>>()[..] else { return false };
    let unacknowledged = queues.split_once(':').and_then(|(sent, _)| u64::from_str_radix(sent, 16).ok());
    local.ends_with(&format!(":{port:04X}")) && unacknowledged > Some(1)
}
