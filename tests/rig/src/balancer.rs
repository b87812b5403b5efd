use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::watch,
};

/// Gives each connection to the next target that accepts it. With one target it is a wire that can be cut.
pub struct Balancer {
    pub address: String,
    targets: Arc<Mutex<Vec<String>>>,
    frozen: watch::Sender<bool>,
    _runtime: Runtime,
}

impl Balancer {
    pub fn start(address: &str, targets: &[&str]) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a runtime");
        let listener = runtime.block_on(TcpListener::bind(address)).expect("a free address");
        let address = listener.local_addr().expect("a bound socket").to_string();
        let balancer = Self { address, targets: Arc::default(), frozen: watch::Sender::new(false), _runtime: runtime };
        balancer.point_at(targets);
        let (targets, frozen) = (balancer.targets.clone(), balancer.frozen.subscribe());
        balancer._runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut targets = targets.lock();
                let first = targets.len().min(1);
                targets.rotate_left(first);
                #[expect(
                    clippy::disallowed_methods,
                    reason = "the balancer owns the runtime, and ends it when it is dropped"
                )]
                tokio::spawn(relay(client, targets.clone(), frozen.clone()));
            }
        });
        balancer
    }

    pub fn point_at(&self, targets: &[&str]) {
        *self.targets.lock() = targets.iter().map(|&target| target.into()).collect();
    }

    /// While it is frozen, connections stay open and nothing passes. A thaw closes them.
    pub fn freeze(&self, is_frozen: bool) {
        self.frozen.send_replace(is_frozen);
    }
}

async fn relay(mut client: TcpStream, targets: Vec<String>, mut frozen: watch::Receiver<bool>) {
    for target in targets {
        let Ok(mut server) = TcpStream::connect(target).await else { continue };
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        let has_frozen = tokio::select! {
            biased;
            _ = frozen.wait_for(|&is_frozen| is_frozen) => true,
            _ = copy_bidirectional(&mut client, &mut server) => false,
        };
        let _ = frozen.wait_for(|&is_frozen| !is_frozen || !has_frozen).await;
        return;
    }
}
