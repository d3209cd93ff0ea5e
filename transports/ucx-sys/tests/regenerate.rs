//! Checks that the committed bindings are what bindgen makes of the installed headers.

const HEADERS: &str = "
#include <ucp/api/ucp.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>
";

const FUNCTIONS: &[&str] = &[
    "ucp_am_(data_release|recv_data_nbx|send_nbx)",
    "ucp_(cleanup|get_version|init_version)",
    "ucp_config_(modify|read|release)",
    "ucp_ep_(close_nbx|create|flush_nbx)",
    "ucp_request_(check_status|free)",
    "ucp_worker_(arm|create|destroy|get_address|get_efd|progress|release_address|set_am_recv_handler)",
    "ucs_(debug_disable_signal|log_push_handler|status_string)",
    "uct_(config_get|config_release|md_config_read|query_components|release_component_list)",
];

/// Flags and field masks, which no function's signature mentions.
const FLAGS: &[&str] = &[
    "ucp_(params|worker_params|ep_params|am_handler_param)_field",
    "ucp_(feature|am_cb_flags|send_am_flags|am_recv_attr_t|op_attr_t|ep_close_flags_t)",
];

#[test]
fn the_committed_bindings_are_current() {
    let generated = bindgen::builder()
        .header_contents("rankwire.h", HEADERS)
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(FLAGS.join("|"))
        .allowlist_var("UCP_API_(MAJOR|MINOR)")
        .blocklist_type(".*va_list.*")
        .dynamic_library_name("Ucx")
        .dynamic_link_require_all(true)
        .derive_default(true)
        .generate_comments(false)
        .prepend_enum_name(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .rust_target("1.85".parse().unwrap())
        .raw_line("use crate::va_list;")
        .generate()
        .expect("the headers of UCX are installed (libucx-dev)")
        .to_string()
        .replace("*mut __va_list_tag", "va_list");
    assert!(generated.contains("UCP_API_MINOR: u32 = 13;"), "the installed headers are not those of UCX 1.13");
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bindings.rs");
    if std::env::var_os("UPDATE_BINDINGS").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == generated, "{path} is stale: run again with UPDATE_BINDINGS=1");
}
