"""Islands: agreeing on a contract, exchanging weight changes through the store, and merging them."""
