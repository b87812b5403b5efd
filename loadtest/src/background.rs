//! A learned PyTorch node whose background fetch is redirected, with a route to the signed URLs and without one.

use std::{thread, time::Duration};

use rig::{Network, Node, within};

use crate::{
    bench::Bench,
    report::{Report, Target},
    site::Site,
    start::longer,
};

pub fn measure(bench: &Bench, report: &mut Report) {
    let (workload, mut site) = (&bench.pytorch, Site::with_signed_urls(bench));
    site.warm(workload);
    (0..2).for_each(|_| _ = site.teach(workload, &[]));
    let node = |site: &Site, has_route: bool| {
        let node = site.node(&[]);
        if !has_route {
            node.cut_off_from(Network::SECOND_HOST);
        }
        node
    };
    let mut starts = [const { Vec::new() }; 3];
    let settings = [("never", true), ("background", true), ("background", false)];
    for (nth, (when, has_route)) in settings.into_iter().enumerate().cycle().take(3 * 3 * bench.runs) {
        site.proxy.stop();
        site.proxy.restart(&["--redirect", when, "--saturated-at", "10GB"]);
        starts[nth].push(site.start_on(&node(&site, has_route), workload));
    }
    let [without, with, unrouted] = starts.map(|own| crate::site::Start::median(own).total);
    let peer = ("Without redirects", without);
    longer(report, "PyTorch, learned, with background redirects", with, peer, Target::AtMost(1.05));
    longer(report, "The same, with no route to the signed URLs", unrouted, peer, Target::AtMost(1.1));

    // The proxy has the whole image, so all that the origin sends from now on goes to the node that has a route.
    let (nodes, size, before) =
        ([true, false].map(|own| node(&site, own)), workload.image.size(), bench.origin.blob_bytes());
    nodes.iter().for_each(|node| _ = site.start_on(node, workload));
    let is_local = |node: &Node| {
        let received = node.bytes_received();
        thread::sleep(Duration::from_secs(2));
        received > size && node.bytes_received() - received < 100_000
    };
    within(15, "both nodes have the whole image", || nodes.iter().all(is_local).then_some(()));
    let sent = (nodes[0].bytes_received() - (bench.origin.blob_bytes() - before)) as f64;
    let (ours, peer) = (format!("{:.0} MB", sent / 1e6), format!("The image: {:.0} MB", size as f64 / 1e6));
    let measure = "Bytes that the proxy sends to a learned node, until the image is all local";
    report.add(measure, ours, peer, sent / size as f64, Target::AtMost(0.12));
    site.proxy.stop();
    nodes.iter().for_each(|node| workload.run(node, &workload.name_at_origin()));
    bench.origin.behave(|origin| (origin.redirect, origin.storage_url) = (false, None));
}
