//! nginx as a slicing cache, with sendfile, open files kept and no access log. `tcp_nopush`
//! stays off: it delays each small answer by 40 ms.

use std::{fs, net::TcpStream};

use rig::{Daemon, Issued, Network};
use tempfile::TempDir;

pub struct Nginx {
    pub address: String,
    _daemon: Daemon,
    _folder: TempDir,
}

impl Nginx {
    /// It has a worker for each core that the caller may use, as the proxy has.
    pub fn start(upstream: &str) -> Self {
        Self::listening(upstream, "reuseport")
    }

    /// It speaks HTTP/1.1 and HTTP/2 over TLS, with the cipher that the client prefers.
    pub fn secure(upstream: &str, Issued { cert, key }: &Issued) -> Self {
        let tls =
            format!("ssl_certificate {cert}; ssl_certificate_key {key}; ssl_protocols TLSv1.3; http2_chunk_size 16k");
        Self::listening(upstream, &format!("reuseport ssl http2; {tls}"))
    }

    fn listening(upstream: &str, how: &str) -> Self {
        let (folder, address) = (rig::scratch(), format!("{}:5003", Network::HOST));
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let config = format!(
            "daemon off; user root; worker_processes {workers}; pid nginx.pid; error_log stderr;
            events {{ worker_connections 4096; }}
            http {{
                access_log off; sendfile on; keepalive_requests 100000000;
                open_file_cache max=4096;
                client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
                uwsgi_temp_path temp; scgi_temp_path temp;
                proxy_cache_path cache keys_zone=blobs:16m inactive=1d use_temp_path=off;
                server {{
                    listen {address} {how};
                    location / {{
                        slice 1m; proxy_cache blobs; proxy_cache_key $uri$slice_range; proxy_cache_lock on;
                        proxy_cache_valid 200 206 1d; proxy_set_header Range $slice_range;
                        proxy_http_version 1.1; proxy_pass {upstream};
                    }}
                }}
            }}"
        );
        fs::write(folder.path().join("nginx.conf"), config).expect("a scratch file");
        // Its own PID namespace ends the workers with it.
        let mut command = Daemon::command("unshare");
        command.args(["--pid", "--fork", "--kill-child", "nginx"]);
        let mut daemon =
            Daemon::start("nginx", command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path()));
        daemon.until("it listens", |_| TcpStream::connect(&address).ok());
        Self { address, _daemon: daemon, _folder: folder }
    }
}
