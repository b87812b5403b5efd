use std::fs;

use super::*;

fn load(text: &str) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("proxy.toml");
    fs::write(&path, text).unwrap();
    Config::load(Some(&path), Settings::default()).map_err(|error| error.to_string())
}

#[test]
fn the_example_states_the_defaults() {
    assert_eq!(load(include_str!("../../config/soci-proxy.toml")), load(""));
    let defaults = load("").unwrap();
    assert_eq!(
        (defaults.listen.port(), defaults.upstreams[0].api(&"docker.io".parse().unwrap()).as_str()),
        (5000, "https://registry-1.docker.io/v2/")
    );
    assert!(defaults.memory_size > 0);
}

#[test]
fn a_file_as_people_save_it_equals_a_clean_one() {
    let clean = "cache_size = \"2GiB\"\ntag_ttl = \"24h\"\n[[upstream]]\nname = \"ghcr.io\"\nurl = \"http://a:1\"\n";
    let saved = "\u{feff}# mine\r\n\r\n\tcache_size = ' 2 gib '\r\ntag_ttl='1d' # a day\r\n[[upstream]]\r\n\
                 name = 'GHCR.io'\r\nurl = 'HTTP://A:1/v2/'";
    assert_eq!(load(saved).unwrap(), load(clean).unwrap());
    assert_eq!(load("tag_ttl = 0\ncache_size = 1024").unwrap().cache_size, 1024);
}

#[test]
fn spaces_around_a_value_and_its_letter_case_do_not_matter() {
    let file = |[access, name, url, pattern, tag, platform, publish]: [&str; 7]| {
        load(&format!(
            "access = {access}\nqueue = 'http://q'\n[[upstream]]\nname = {name}\nurl = {url}\n\
             [[rule]]\nrepositories = [{pattern}]\nplatforms = [{platform}]\n\
             [[on_push]]\nrepositories = [{pattern}]\ntags = [{tag}]\npublish = {publish}"
        ))
    };
    let typed = file(["' Open '", "' A.test '", "' http://a:1 '", "' ** '", "' v* '", "' Linux/ARM64 '", "2"]);
    assert_eq!(
        typed.unwrap(),
        file(["'open'", "'a.test'", "'http://a:1'", "'**'", "'v*'", "'linux/arm64'", "'v2'"]).unwrap()
    );
}

#[test]
fn a_mistake_is_named_with_its_file_line_key_and_cause() {
    for (text, expected) in [
        ("\ncache_size = \"lots\"", "proxy.toml:2: cache_size: \"lots\" is not a size"),
        ("cache_size = -1", "proxy.toml:1: cache_size: \"-1\" is not a size"),
        ("\n\ncache-size = \"1GiB\"", "proxy.toml:3: cache-size: unknown field"),
        ("cache_size = 100GiB", "proxy.toml:1: cache_size: "),
        ("tag_ttl = 30", "proxy.toml:1: tag_ttl: \"30\" is not a duration"),
        ("tag_ttl = \"-5s\"", "proxy.toml:1: tag_ttl: \"-5s\" is not a duration"),
        ("listen = true", "proxy.toml:1: listen: invalid type: boolean `true`, expected a string"),
        ("cache_size = 1.5", "proxy.toml:1: cache_size: expected text in quotes"),
        ("span_size = 0", "proxy.toml:1: span_size: \"0\" is not a span size"),
        ("listen = \":1\"\nlisten = \":2\"", "proxy.toml:2: listen: duplicate key"),
        ("[[upstream]]\nname = \"a\"\nurl = \"a:5000\"", "proxy.toml:3: upstream[0].url: expected a URL"),
        ("[[upstream]]\nurl = \"http://a\"", "proxy.toml:1: upstream[0]: missing field `name`"),
        ("[[upstream]]\nname = \"a\"\n[[upstream]]\nname = \"A\"", "proxy.toml:4: upstream[1].name: a is named twice"),
        ("[[upstream]]\nname = 'a'\npassword = 'hunter2'", "proxy.toml:3: upstream[0].password: it needs a username"),
        ("[[upstream]]\nname = 'a'\npassword = ['hunter2']", "proxy.toml:3: upstream[0].password: expected"),
        ("[[upstream]]\nname = 'a'\npassword = hunter2", "proxy.toml:3: password: "),
        ("[[upstream]]\nname = 'a'\npassword.file = 'none'", "proxy.toml:3: upstream[0].password: cannot read"),
        (
            "[[upstream]]\nname = '*.example.com'\nidentity_token = 'hunter2'",
            "proxy.toml:2: upstream[0].name: a client",
        ),
        (
            "[[client]]\nname = 'a'\npassword_hash = 'hunter2'\nrepositories = []",
            "proxy.toml:3: client[0].password_hash",
        ),
        ("warm_images = ['a b']", "proxy.toml:1: warm_images: \"a b\" is not an image's name"),
        ("[warm_pods]\nnamespaces = ['ml-*']", "proxy.toml:2: warm_pods.namespaces: \"ml-*\" is not a namespace"),
        ("access = 'closed'", "proxy.toml:1: access: \"closed\" is not one of"),
        ("access = 'clients'", "no [[client]]"),
        ("listen = ':1'\n[[upstream]]\nname = '*.dkr.ecr.*.amazonaws.com'", "Choose --access"),
        ("listen = ':1'\n[[upstream]]\nname = 'a'\nidentity_token = 'hunter2'", "Choose --access"),
        ("[[upstream]]\nname = \"1.2.3.999\"", "proxy.toml:2: upstream[0].name: a registry name"),
        ("[[upstream]]\nname = \"a\"\nurl = \"https://me:hunter2@a\"", "proxy.toml:3: upstream[0].url: "),
    ] {
        let error = load(text).unwrap_err();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}
