//! Redirects of the background fetch, with the test in the part of the snapshotter.

use std::{net::IpAddr, thread, time::Duration};

use rig::{Image, Launch, Layer, Lazy, Origin, Proxy, archive, eventually, media_type, noise};

use crate::{BINARY, MIB};

const SPAN: usize = MIB / 4;
const HOT: [usize; 3] = [30, 7, 20];

/// Returns once a start that reads `HOT` has been learnt.
fn learnt(settings: &str, upstream: &str) -> (Origin, Proxy, Image) {
    let plain = archive(&[("file", &noise(1, 12 * MIB))]);
    let (origin, image) = (Origin::start(), Image::new(&[Layer::new(media_type::TAR, plain.clone().into(), &plain)]));
    origin.push("app", "v1", &image);
    origin.behave(|origin| origin.redirect = true);
    let upstream = format!("[[upstream]]\nname = 'origin.test'\nurl = '{}'\n{upstream}", origin.url());
    let proxy = Launch::new(BINARY, &["--span-size", "256KiB"]).config(&format!("{settings}\n{upstream}")).start();
    let node = Lazy::new(&proxy, "app", None);
    assert!(node.prefetch(&image).is_empty());
    let mount = node.mount(&image.layers[0]);
    HOT.iter().for_each(|span| drop(mount.read(span * SPAN..(span + 1) * SPAN)));
    eventually("it is learnt", || (node.prefetch(&image).len() == HOT.len()).then_some(()));
    (origin, proxy, image)
}

/// Reads spans at the pace of the background fetch, and returns the statuses.
fn sweep<const N: usize>(node: &Lazy, url: &str, spans: [usize; N]) -> [u16; N] {
    spans.map(|span| {
        thread::sleep(Duration::from_millis(100));
        node.client.range(url, &format!("{}-{}", span * SPAN, (span + 1) * SPAN - 1)).status
    })
}

/// A label that the proxy cannot check counts as that of a mount whose start is over.
fn old_mount(image: &Image, name: impl std::fmt::Display) -> String {
    format!("/v2/app/blobs/{}?mount={name}", image.layers[0].digest)
}

#[test]
fn only_what_no_start_reads_is_redirected_and_only_while_the_node_has_a_route() {
    let (_origin, proxy, image) = learnt("redirect = 'background'", "metered = false");
    let (node, layer, mut mounts) = (Lazy::new(&proxy, "app", None), &image.layers[0], 0..);
    assert_eq!(sweep(&node, &node.mount(layer).url, [1, 2, 3]), [206; 3], "the background fetch rests during a start");
    let url = eventually("the cache knows what starts read", || {
        let url = old_mount(&image, mounts.next().unwrap());
        (sweep(&node, &url, [5, 6, 8, 40, 20]) == [206, 307, 307, 307, 206]).then_some(url)
    });
    assert_eq!(proxy.get(&format!("/v2/app/blobs/{}", layer.digest)).status, 200, "a full pull is served");

    let elsewhere =
        rig::Client::build(proxy.base().into(), |client| client.local_address(IpAddr::from([127, 0, 0, 2])));
    let other = Lazy::new(&elsewhere, "app", None).mount(layer).url;
    let renewed = eventually("a node that is refused gets a mount URL that is never redirected", || {
        sweep(&node, &old_mount(&image, mounts.next().unwrap()), [1, 2]);
        Some(node.mount(layer).url).filter(|url| url.contains("&direct="))
    });
    assert!(!other.contains("direct"));
    assert_eq!(sweep(&node, &renewed.replace("mount=", "mount=old"), [1, 2, 3]), [206; 3]);

    let failures = proxy.metric("soci_proxy_redirect_failures_total");
    assert_eq!(sweep(&node, &url, [40, 41, 42]), [206; 3]);
    assert_eq!(proxy.metric("soci_proxy_redirect_failures_total"), failures + 1.0);
    assert!(proxy.metric("soci_proxy_redirected_bytes_total") >= 3.0 * SPAN as f64 && proxy.logged("ignature=") == 0);
}

#[test]
fn an_upstream_counts_as_metered_unless_the_config_says_otherwise() {
    let (_origin, proxy, image) = learnt("redirect = 'background'", "");
    assert_eq!(sweep(&Lazy::new(&proxy, "app", None), &old_mount(&image, 1), [1, 2, 3]), [206; 3]);
}

#[test]
fn a_saturated_replica_gives_every_node_its_prefetch_and_redirects_it() {
    let (_origin, proxy, image) = learnt("redirect = 'background'\nsaturated_at = '1kB'", "metered = false");

    eventually("the prefetch is redirected, and other reads of the start are not", || {
        let node = Lazy::new(&proxy, "app", None);
        assert_eq!(node.prefetch(&image).len(), HOT.len());
        (sweep(&node, &node.mount(&image.layers[0]).url, [12, 7, 30, 13]) == [206, 307, 307, 206]).then_some(())
    });
}

#[test]
fn an_agents_download_is_redirected_as_it_says_and_its_reads_never() {
    let (_origin, proxy, image) = learnt("redirect = 'background'", "metered = false");
    let agent = Lazy::new(&proxy, "app", Some("key"));
    agent.index(&image);
    let mount = agent.mount(&image.layers[0]);
    (1..6).for_each(|span| drop(mount.read(span * SPAN..(span + 1) * SPAN)));
    let status = |intent| agent.client.with("soci-proxy-intent", intent).range(&mount.url, "0-99999").status;
    assert_eq!(["background", "background direct", "nonsense"].map(status), [307, 206, 206]);
}
