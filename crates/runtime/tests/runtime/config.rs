use std::process::Command;
use std::time::Duration;

use rankwire_runtime::{Config, Placement};

#[test]
fn serde_reads_sizes_times_and_numbers_and_keeps_other_defaults() {
    let config: Config = serde_json::from_str(r#"{"ranks": 3, "budget": "64MiB", "long_wait": "250ms"}"#).unwrap();
    assert_eq!((config.ranks, config.budget, config.long_wait), (Some(3), 64 << 20, Duration::from_millis(250)));
    assert_eq!(config.placement, Placement::Auto);
}

#[test]
fn serde_round_trips() {
    let mut changed = Config::default();
    (changed.ranks, changed.placement, changed.trace) = (Some(7), Placement::Threads, Some("007".into()));
    for config in [Config::default(), changed] {
        assert_eq!(serde_json::from_str::<Config>(&serde_json::to_string(&config).unwrap()).unwrap(), config);
    }
}

#[test]
fn a_bad_value_names_its_setting() {
    let bad = [("budget", "\"lots\""), ("budget", "-1"), ("ranks", "[1]"), ("long_wait", "30"), ("budgett", "1")];
    for (name, value) in bad {
        let error = serde_json::from_str::<Config>(&format!("{{\"{name}\": {value}}}")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("bad value for {name}: ")), "{error}");
    }
}

/// Runs again as a child for each value, since a process cannot safely change its own variables.
#[test]
fn variables_override_the_defaults() {
    match std::env::var("RANKWIRE_BUDGET").as_deref() {
        Ok("1 KiB") => assert_eq!(Config::from_env().unwrap().budget, 1024),
        Ok("much") => assert_eq!(
            Config::from_env().unwrap_err().to_string(),
            "bad value for RANKWIRE_BUDGET: \"much\": expected a size such as 65536 or 64MiB"
        ),
        _ => {
            for value in ["1 KiB", "much"] {
                let mut child = Command::new(std::env::current_exe().unwrap());
                let output = child.arg("variables_override").env("RANKWIRE_BUDGET", value).output().unwrap();
                assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
            }
        }
    }
}

#[test]
fn a_refused_token_is_not_shown() {
    let error = Config::default().set("token", "hush").unwrap_err().to_string();
    assert!(error.starts_with("bad value for token: ") && !error.contains("hush"), "{error}");
}
