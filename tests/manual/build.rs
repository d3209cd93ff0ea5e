//! Takes the first program from the manual, for its commands to run.

fn main() -> std::io::Result<()> {
    const PAGE: &str = "../../docs/getting-started.md";
    println!("cargo::rerun-if-changed={PAGE}");
    let page = std::fs::read_to_string(PAGE)?;
    let program = page.split("```").find_map(|block| block.strip_prefix("rust\n")).expect("the page has a program");
    std::fs::write(std::env::var("OUT_DIR").expect("cargo sets it") + "/ring.rs", program)
}
