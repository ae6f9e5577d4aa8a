"""From the images and sounds in messages to spans among a prompt's tokens."""
