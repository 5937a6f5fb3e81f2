# A UR arm under FZI's Cartesian compliance controller, with the compliance action.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/image_raw
    device: {path: /dev/video0, size: [640, 480], rate_hz: 30}  # this stack opens it
    crop: [80, 0, 480, 480]
    size: [96, 96]
  pose:
    # From the measured joints. The controller's own `current_pose` is its command, and UR's
    # tcp_pose_broadcaster reports in `base`, which is `base_link` rotated by 180 degrees.
    # Raise robot_state_publisher's `publish_frequency` from its 20 Hz to 100 or more.
    type: tf
    frame: base_link  # the controller's `robot_base_link`
    child_frame: tool0  # its `end_effector_link`
    count: 3
  wrench:
    type: wrench
    topic: force_torque_sensor_broadcaster/wrench
    frame: tool0_controller  # compliance labels need the axes of the tool that `pose` follows

arms:
  arm:
    action: compliance
    state: pose
    force: [wrench]
    compliance_labels:
      stiffness_n_per_m: [200, 1000]
    controller:
      preset: fzi
      name: cartesian_compliance_controller
      frame: base_link  # the controller drops targets in any other frame
      # Its `stiffness.trans_x`, `_y` and `_z`. Keep them equal, so that their axes do not matter.
      fixed_stiffness_n_per_m: [500, 500, 500]
    limits:
      workspace_m: {x: [0.3, 0.6], y: [-0.2, 0.2], z: [0.15, 0.5]}  # measure your own
      speed_m_per_s: 0.1  # for the first runs
