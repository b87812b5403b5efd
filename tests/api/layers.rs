//! Each module imports only those that `src/lib.rs` lists after it, and each name stands for one type.

use std::{collections::BTreeMap, fs, path::Path};

#[test]
fn imports_follow_the_order_of_the_design() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let listing = fs::read_to_string(source.join("lib.rs")).unwrap();
    let names = |group: &'_ str| {
        Vec::from_iter(group.lines().filter_map(|line| Some(line.strip_prefix("mod ")?.strip_suffix(';')?.to_owned())))
    };
    let groups = Vec::from_iter(listing.split("\n\n").map(names).filter(|group| !group.is_empty()));
    let formats = ["ecr", "oci", "record", "repack", "soci"];
    let rank = |name: &str| {
        let listed = groups.iter().position(|group| group.iter().any(|own| own == name));
        listed.or(formats.contains(&name).then_some(groups.len()))
    };
    let mut imports = 0;
    for file in rig::files(&source).iter().filter(|file| file.extension().is_some_and(|ending| ending == "rs")) {
        let own = file.strip_prefix(&source).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        // Unit tests build their service with all the others.
        let Some(own_rank) = rank(own).filter(|_| own != "testing" && !file.ends_with("tests.rs")) else { continue };
        for used in
            fs::read_to_string(file).unwrap().split("crate::").skip(1).flat_map(first_names).filter(|used| *used != own)
        {
            assert!(rank(used) > Some(own_rank), "{} imports {used}", file.display());
            imports += 1;
        }
    }
    assert!(imports > 200, "{imports}");
}

#[test]
fn the_lower_files_of_the_cache_import_no_file_above_them() {
    let order = ["chunk", "seal", "disk", "slot", "blob", "parts"];
    for (nth, own) in order.iter().enumerate() {
        let source = fs::read_to_string(format!("{}/src/cache/{own}.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for used in source.split("super::").skip(1).flat_map(first_names) {
            assert!(!order[nth..].contains(&used), "{own} imports {used}");
        }
    }
}

#[test]
fn the_parts_of_node_and_of_its_agent_import_only_those_below_them() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/node");
    let listing = fs::read_to_string(folder.join("agent.rs")).unwrap();
    let in_agent = Vec::from_iter(listing.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    let in_node = ["daemonset", "ctr", "doctor", "config", "agent", "containerd", "host"];
    let mut imports = 0;
    for (folder, order, paths) in
        [(folder.join("agent"), &in_agent[..], ["super::", "agent::"]), (folder, &in_node, ["super::", "node::"])]
    {
        for file in rig::files(&folder) {
            let inside = file.strip_prefix(&folder).unwrap();
            let own = inside.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
            let (rank, source) =
                (|name: &str| order.iter().position(|own| *own == name), fs::read_to_string(&file).unwrap());
            // Deeper down, `super` is the part itself.
            for path in &paths[usize::from(inside.iter().count() > 1)..] {
                for used in source.split(path).skip(1).flat_map(first_names).filter(|used| rank(used).is_some()) {
                    assert!(rank(used) >= rank(own), "{} imports {used}", file.display());
                    imports += 1;
                }
            }
        }
    }
    assert!(imports > 100, "{imports}");
}

#[test]
fn no_two_types_share_a_name() {
    let (root, mut homes) = (Path::new(env!("CARGO_MANIFEST_DIR")), BTreeMap::<String, Vec<_>>::new());
    let files = ["src", "formats/src"].into_iter().flat_map(|folder| rig::files(&root.join(folder)));
    for file in files.filter(|file| !file.ends_with("tests.rs")) {
        // An indented type belongs to a function, a trait or a module of tests.
        for line in fs::read_to_string(&file).unwrap().lines().filter(|line| !line.starts_with([' ', '/'])) {
            let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
            let name = words.find(|word| ["struct", "enum", "trait", "type"].contains(word)).and_then(|_| words.next());
            name.inspect(|&name| homes.entry(name.into()).or_default().push(file.clone()));
        }
    }
    assert!(homes.len() > 300, "{}", homes.len());
    // These are always written with their module's name.
    homes.retain(|name, files| files.len() > 1 && !["Arguments", "Command", "Error"].contains(&&**name));
    assert!(homes.is_empty(), "{homes:#?}");
}

/// `a` and `d`, of `{a::{b, c}, d};`.
fn first_names(tree: &str) -> Vec<&str> {
    let name = |from: usize| {
        tree[from..].trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
    };
    let (mut depth, mut names) = (0, vec![name(0)]);
    for (at, c) in tree.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => names.push(name(at + 1)),
            _ => {}
        }
    }
    names.into_iter().filter(|name| !name.is_empty()).collect()
}
